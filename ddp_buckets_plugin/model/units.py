"""How sizes, times, rates, ranks and GPUs are written in a sentence."""

from collections.abc import Iterable, Sequence
from itertools import groupby

MIB = 1 << 20
GIB = 1 << 30
_MOST_STRETCHES = 4


def format_bytes(size_bytes: float) -> str:
    """Write a size in MiB, which is what ``bucket_cap_mb`` and ``nvidia-smi`` count in, and from 10 GiB in GiB."""
    if abs(size_bytes) < 1024:
        return f"{size_bytes:,.0f} B"
    size = abs(size_bytes)
    scale, unit = (1024, "KiB") if size < MIB else (MIB, "MiB") if size < 10 * GIB else (GIB, "GiB")
    return f"{size_bytes / scale:,.1f}".removesuffix(".0") + f" {unit}"


def format_time(time_us: float) -> str:
    size = abs(time_us)
    if size >= 1e6:
        return f"{time_us / 1e6:,.2f} s"
    if size >= 1e5:
        return f"{time_us / 1e3:.0f} ms"
    return f"{time_us / 1e3:.1f} ms" if size >= 1e3 else f"{time_us:.0f} µs"


def format_rate(bytes_per_s: float) -> str:
    """Write a bandwidth in powers of ten, as nccl-tests does."""
    for scale, unit in ((1e9, "GB/s"), (1e6, "MB/s")):
        if bytes_per_s >= scale:
            return f"{bytes_per_s / scale:,.1f} {unit}"
    return f"{bytes_per_s / 1e3:,.1f} kB/s"


def format_count(value: float) -> str:
    """Write a rate of samples with three significant digits or more."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def name_numbers(noun: str, numbers: Iterable[int]) -> str:
    """Write "rank 1", "ranks 1 and 3" or "ranks 1–7", and only a count where that would be a long list."""
    ordered = sorted(set(numbers))
    stretches: list[str] = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        stretch = [str(number) for _, number in pairs]
        stretches += [f"{stretch[0]}–{stretch[-1]}"] if len(stretch) > 2 else stretch
    if not 0 < len(stretches) <= _MOST_STRETCHES:
        return counted(len(ordered), noun)
    return f"{noun}{'s' if len(ordered) > 1 else ''} {listed(stretches)}"


def name_ranks(ranks: Iterable[int]) -> str:
    return name_numbers("rank", ranks)


def name_gpu(index: int | None, host: str | None = None) -> str:
    return ("a GPU" if index is None else f"GPU {index}") + (f" of {host}" if host else "")


def format_gbit(bytes_per_s: float) -> str:
    """Write a rate in the unit that links are sold in."""
    gbit = bytes_per_s * 8 / 1e9
    if gbit < 1:
        return f"{gbit * 1e3:.{0 if gbit >= 0.01 else 2}f} Mbit/s"
    return f"{gbit:,.0f} Gbit/s" if gbit >= 100 else f"{gbit:.3g} Gbit/s"


def listed(phrases: Sequence[str]) -> str:
    """Write "a, b and c"."""
    return " and ".join(filter(None, (", ".join(phrases[:-1]), *phrases[-1:])))


def first_few(names: Sequence[str], most: int, noun: str = "") -> list[str]:
    """Keep the first names, and count the rest as "2 more" or, with a noun such as "other", as "2 others"."""
    rest = len(names) - most
    if rest <= 0:
        return list(names)
    return [*names[:most], counted(rest, noun) if noun else f"{rest:,} more"]


def sentence_case(phrase: str) -> str:
    return phrase[:1].upper() + phrase[1:]
