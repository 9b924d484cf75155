"""The allocator's snapshot at the moment at which a GPU runs out of memory, before the exception frees anything."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.gaps import tell
from ddp_buckets_plugin.recorder.step_times import FIRST_STEPS


class OutOfMemoryWatch:
    """Noting each block's line slows allocation, so it is done only through the first steps, which are not timed.

    That covers the weights, the optimizer's state, the first blocks of any leak, and a batch that never fits.
    """

    def __init__(self, path: Callable[[], Path], on_change: Callable[[], object]) -> None:
        self._path, self._on_change = path, on_change
        self.saved: Path | None = None
        self._steps = 0
        self._is_installed = self._is_closed = False
        self._notes_lines = False
        self._script_keeps_history = False
        self._is_in_own_call = False
        # The backward pass has a thread for each GPU.
        self._lock = threading.Lock()

    def notice_scripts_history(self) -> None:
        """Call before the script runs. A history that the script keeps itself is left as the script set it."""
        internals.before_memory_history_changes(self._give_way)

    def install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            with self._attempt():
                internals.once_cuda_is_initialised(self._attach)

    def step_ended(self) -> None:
        self._steps += 1
        if self._steps == FIRST_STEPS and self._notes_lines:
            self._note_lines(False)
        if self.saved is not None:
            # The error was caught, as by a search for the batch size or for cuDNN's fastest algorithm.
            with self._attempt():
                saved, self.saved = self.saved, None
                saved.unlink(missing_ok=True)
                self._on_change()

    def close(self) -> None:
        """The window's last record allocates a little, and a failure of that must not replace the script's."""
        self._is_closed = True

    def forget(self) -> None:
        """For a forked child, which takes steps and saves a snapshot of its own."""
        self.saved, self._steps = None, 0

    def _attach(self) -> None:
        with self._attempt():
            internals.on_out_of_memory(self._save)
            if self._steps < FIRST_STEPS and not self._script_keeps_history:
                self._note_lines(True)

    def _note_lines(self, enabled: bool) -> None:
        self._is_in_own_call = True
        with self._attempt():
            internals.keep_memory_history(enabled)
            self._notes_lines = enabled
        self._is_in_own_call = False

    def _give_way(self) -> None:
        if not self._is_in_own_call:
            self._script_keeps_history, self._notes_lines = True, False

    def _save(self, *_: int) -> None:
        if self._is_closed:
            return
        with self._lock, self._attempt():
            path = self._path()
            # The other ranks fail soon after, and whoever started them then kills this one, perhaps while it writes.
            partial = path.with_name(f".{path.name}.part")
            try:
                internals.dump_memory_snapshot(partial)
                self.saved = partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            self._on_change()

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """An error of ours would take the place of the script's own, or fail its first CUDA call."""
        try:
            yield
        except Exception as error:
            tell(f"cannot keep a snapshot for when memory runs out: {type(error).__name__}: {error}")
