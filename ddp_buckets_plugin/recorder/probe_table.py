"""The probe's results as text."""

from itertools import groupby

from ddp_buckets_plugin.model.collective import SEND_RECV, bus_factor
from ddp_buckets_plugin.model.units import format_bytes, format_gbit, format_rate, format_time
from ddp_buckets_plugin.readers.link_tests import ProbeResults, ProbeTiming

_COLUMNS = ("size", "first call", "median", "fastest", "slowest", "algbw", "busbw")
#: Contents differ when their medians are this far apart, and their timed calls do not overlap.
_DIFFERENT = 1.1
_NAMES = {"random": "random data", "zeros": "zeros", "untouched": "untouched memory"}


def format_results(results: ProbeResults) -> str:
    blocks, largest = [], []
    for (operation, contents), group in groupby(results.timings, lambda timing: (timing.operation, timing.contents)):
        timings = list(group)
        factor = bus_factor(operation, results.world_size)
        lines = [_line(_COLUMNS), *(_line(_cells(timing, factor)) for timing in timings)]
        blocks.append("\n".join([f"{_title(results, operation)}, {_NAMES[contents]}", *lines]))
        largest.append(timings[-1])
    sentences = []
    for base in (timing for timing in largest if timing.contents == "random"):
        sentences.append(_verdict(results, base))
        sentences += [_comparison(base, one) for one in largest if one.operation == base.operation and one is not base]
    return "\n\n".join([*blocks, "\n".join(sentences)])


def _title(results: ProbeResults, operation: str) -> str:
    if operation == SEND_RECV:
        return f"{results.backend} send/recv from rank 0 to rank {results.world_size - 1}"
    return f"{results.backend} all-reduce on {results.world_size} ranks"


def _line(cells: tuple[str, ...]) -> str:
    return "".join(f"{cell:>13}" for cell in cells)


def _cells(timing: ProbeTiming, factor: float) -> tuple[str, ...]:
    times = map(format_time, (timing.first_us, timing.time_us, timing.fastest_us, timing.slowest_us))
    return format_bytes(timing.size_bytes), *times, format_rate(_algbw(timing)), format_rate(_algbw(timing) * factor)


def _algbw(timing: ProbeTiming) -> float:
    return timing.size_bytes / timing.time_us * 1e6


def _verdict(results: ProbeResults, timing: ProbeTiming) -> str:
    busbw = _algbw(timing) * bus_factor(timing.operation, results.world_size)
    return (
        f"{_title(results, timing.operation)}: a bus bandwidth of {format_rate(busbw)} ({format_gbit(busbw)}) "
        f"at {format_bytes(timing.size_bytes)}."
    )


def _comparison(base: ProbeTiming, other: ProbeTiming) -> str:
    ratio = base.time_us / other.time_us
    apart = other.slowest_us < base.fastest_us or base.slowest_us < other.fastest_us
    start = f"  With {_NAMES[other.contents]}: {ratio:.2f} times the speed of random data"
    if apart and max(ratio, 1 / ratio) >= _DIFFERENT:
        return f"{start}. The difference held in every round; the timings do not show its cause."
    return f"{start}, which is no clear difference."
