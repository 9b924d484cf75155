"""A model's layers, from the names that the recorder saved. They are what gets checkpointed, or sharded one by one."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from ddp_buckets_plugin.model.record import Record, RecordedParameter

#: The shape of each parameter of a module, by its name within the module.
_Contents = dict[str, tuple[int, ...]]


class NamedLayers(Struct, frozen=True):
    #: By a layer's name, the regular expression that it shares with the others of its kind.
    kinds: dict[str, str]

    @property
    def pattern(self) -> str:
        """It matches their names both before and after ``torch.compile`` has wrapped the model."""
        return "|".join(dict.fromkeys(self.kinds.values())).replace(r"_orig_mod\.", r"(_orig_mod\.)?")

    def layer_of(self, parameter_name: str | None) -> str | None:
        return next((name for name in _modules_of(parameter_name or "") if name in self.kinds), None)


def name_layers(record: Record | None) -> NamedLayers | None:
    """A layer is a numbered module, or one in a container, that is made of others. A stage of layers is none.

    Return None where the names cannot tell: without one recorded model, or if modules repeat without a number.
    """
    if record is None or len(record.wrappers) != 1:
        return None
    compound, containers = _compound_modules(record.wrappers[0].parameters), set(record.wrappers[0].containers)
    kinds: defaultdict[str, dict[str, _Contents]] = defaultdict(dict)
    for name, contents in compound.items():
        if re.search(r"\d[^.]*$", name) or name.rpartition(".")[0] in containers:
            kinds[_pattern(name)][name] = contents
    stacks = [pattern for pattern, modules in kinds.items() if _has_twins(modules, containers)]
    chosen: list[str] = []
    for pattern, modules in sorted(kinds.items(), key=lambda kind: kind[0].count(".")):
        if len(modules) < 2 or not containers.isdisjoint(modules) or any(_lies_in(pattern, outer) for outer in chosen):
            continue
        repeats, is_list = pattern in stacks, _are_lists(modules.values())
        holds_stack = any(_lies_in(stack, pattern) for stack in stacks)
        if (repeats and not is_list) or (not holds_stack and (repeats or not is_list)):
            chosen.append(pattern)
    unnumbered = [tuple(contents) for name, contents in compound.items() if name not in containers]
    if not chosen and len(set(unnumbered)) < len(unnumbered):
        return None
    return NamedLayers({name: pattern for pattern in chosen for name in kinds[pattern]})


def _compound_modules(parameters: Collection[RecordedParameter]) -> dict[str, _Contents]:
    """Return the modules whose children have parameters."""
    modules: defaultdict[str, _Contents] = defaultdict(dict)
    for parameter in parameters:
        for name in _modules_of(parameter.name)[:-1]:
            modules[name][parameter.name.removeprefix(f"{name}.")] = parameter.tensor.shape
    return modules


def _modules_of(name: str) -> list[str]:
    """Return the modules around a parameter, the outermost first."""
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def _pattern(name: str) -> str:
    return r"\d+".join(map(re.escape, re.split(r"\d+", name)))


def _lies_in(pattern: str, outer: str) -> bool:
    return pattern.startswith(rf"{outer}\.")


def _has_twins(modules: Mapping[str, _Contents], containers: Collection[str]) -> bool:
    """Whether one module calls two of them whose parameters have the same shapes."""

    def caller(name: str) -> str:
        return next((outer for outer in reversed(_modules_of(name)) if outer not in containers), "")

    return len({(caller(name), *contents.items()) for name, contents in modules.items()}) < len(modules)


def _are_lists(modules: Iterable[_Contents]) -> bool:
    """Whether one has only numbers for children, or each has children that differ only in their numbers."""
    children = [{_pattern(name.partition(".")[0]) for name in contents} for contents in modules]
    return {r"\d+"} in children or all(len(own) == 1 and r"\d+" in min(own) for own in children)
