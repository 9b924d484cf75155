"""How ranks and GPUs are named in a sentence."""

from collections.abc import Iterable
from itertools import groupby

from ddp_buckets_plugin.model.units import counted

_MOST_STRETCHES = 4


def name_numbers(noun: str, numbers: Iterable[int]) -> str:
    """Write "rank 1", "ranks 1 and 3" or "ranks 1–7", and only a count where that would be a long list."""
    ordered = sorted(set(numbers))
    stretches: list[str] = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        stretch = [str(number) for _, number in pairs]
        stretches += [f"{stretch[0]}–{stretch[-1]}"] if len(stretch) > 2 else stretch
    if not 0 < len(stretches) <= _MOST_STRETCHES:
        return counted(len(ordered), noun)
    listed = " and ".join(filter(None, (", ".join(stretches[:-1]), stretches[-1])))
    return f"{noun}{'s' if len(ordered) > 1 else ''} {listed}"


def name_ranks(ranks: Iterable[int]) -> str:
    return name_numbers("rank", ranks)


def name_gpu(index: int | None, host: str | None = None) -> str:
    return ("a GPU" if index is None else f"GPU {index}") + (f" of {host}" if host else "")
