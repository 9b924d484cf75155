"""Calling back from other people's code, without importing any of it sooner than the script does.

What we may patch: functions and classes of torch, DeepSpeed and ``multiprocessing``, and ``sys.exit``, which pickles
refer to by name. A patch passes arguments, results and errors on unchanged. We leave nothing on the job's
models, optimizers or tensors,
and install no signal handler. The exceptions, for the job's optimizers, are in ``clock.py``.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class PicklesAsNone:
    """For an object that a hook refers to. cloudpickle copies the hooks along with a script's own optimizer class.

    A hook that does nothing when it finds None makes a copy that trains as usual, and loads without this package.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def surround(
    owner: Any, name: str, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
) -> None:
    """Make ``owner.name`` call both with its positional arguments. Not for code that ``torch.compile`` may reach."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        if before:
            before(*args)
        result = original(*args, **kwargs)
        if after:
            after(*args)
        return result

    setattr(owner, name, surrounded)


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call back once, as soon as the module has been imported, which may be now or never."""
    if module := sys.modules.get(name):
        callback(module)
    else:
        sys.meta_path.insert(0, _ImportWatch(name, callback))


class _ImportWatch:
    """A finder that lets the others find the module, and stands in for its loader until it runs."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._is_asking = self._is_done = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking or self._is_done:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self, module: ModuleType) -> None:
        # It stays in `sys.meta_path`, through which another thread may be going.
        if not self._is_done:
            self._is_done = True
            self._callback(module)


class _WatchedLoader:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
