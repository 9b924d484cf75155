"""Say in words what a bandwidth chart shows."""

from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.operations import SEND_RECV, SYMMETRIC
from ddp_buckets_plugin.model.units import counted, format_bytes, format_rate, format_time
from ddp_buckets_plugin.schema.communication import Bandwidth, SizePoint

#: A reading is worth a sentence when it is this far from the true rate.
_MISLEADING = 0.8
#: The share of a timer's reading from which a cause is named.
_WORTH_NAMING = 0.05
#: A message up to this size is a single packet on any link.
_TINY_BYTES = 1024


class TimerReading(Struct, frozen=True, kw_only=True):
    """What a timer around each call would add up to, on the rank that spends longest in it."""

    size_bytes: float
    total_us: float
    #: Two parts of ``total_us``: waiting for other ranks, and time in which the link served other calls.
    waiting_us: float
    sharing_us: float


def describe_bandwidth(bandwidth: Bandwidth, operation: str, timer: TimerReading) -> str:
    steady = [point for point in bandwidth.points if not point.warmup]
    largest = steady[-1]
    if largest.size_bytes <= _TINY_BYTES:
        return _latency_only(bandwidth, largest)
    overall = sum(p.calls * p.size_bytes for p in steady) / sum(p.calls * p.time_us for p in steady) * 1e6
    as_timed = timer.size_bytes / timer.total_us * 1e6
    sentences = [_rate(bandwidth, largest)]
    if bandwidth.lower_bound:
        sentences.append("Ranks are missing, so that may include waiting for them: add their traces.")
    elif as_timed < _MISLEADING * overall and (extras := _counted_by_timer(bandwidth, timer)):
        sentences.append(
            f"A timer around the calls would read {format_rate(as_timed)}, because it also counts {extras}."
        )
    if operation not in SYMMETRIC and operation != SEND_RECV:
        sentences.append("Ranks leave this operation at different times, so its rate can read high.")
    fit = None if bandwidth.lower_bound else bandwidth.fit
    if fit and fit.latency_us and steady[0].size_bytes < (half_bytes := fit.latency_us * fit.algbw_bytes_per_s / 1e6):
        sentences.append(
            f"Below {format_bytes(half_bytes)} a message is mostly latency, {format_time(fit.latency_us)} a call."
        )
    return " ".join([*sentences, _verdict(bandwidth)])


def format_gbit(bytes_per_s: float) -> str:
    """Write a rate in the unit that links are sold in."""
    gbit = bytes_per_s * 8 / 1e9
    if gbit < 1:
        return f"{gbit * 1e3:.{0 if gbit >= 0.01 else 2}f} Mbit/s"
    return f"{gbit:,.0f} Gbit/s" if gbit >= 100 else f"{gbit:.3g} Gbit/s"


def _rate(bandwidth: Bandwidth, point: SizePoint) -> str:
    gbit = format_gbit(point.busbw_bytes_per_s)
    if point.busbw_bytes_per_s != point.algbw_bytes_per_s:
        gbit = f"bus bandwidth {format_rate(point.busbw_bytes_per_s)}, or {gbit}"
    return (
        f"`{bandwidth.name}` moves its largest messages, of {format_bytes(point.size_bytes)}, at "
        f"{'no less than ' if bandwidth.lower_bound else ''}{format_rate(point.algbw_bytes_per_s)} ({gbit})."
    )


def _latency_only(bandwidth: Bandwidth, point: SizePoint) -> str:
    sentence = (
        f"`{bandwidth.name}` takes {'up to ' if bandwidth.lower_bound else ''}{format_time(point.time_us)} for its "
        f"largest messages, of {format_bytes(point.size_bytes)}. They are too small to show the link's bandwidth."
    )
    return f"{sentence} {_verdict(bandwidth)}" if bandwidth.yardstick else sentence


def _counted_by_timer(bandwidth: Bandwidth, timer: TimerReading) -> str:
    causes = []
    if timer.waiting_us >= _WORTH_NAMING * timer.total_us:
        causes.append(f"waiting for {'the other rank' if bandwidth.group_size == 2 else 'other ranks'}")
    if timer.sharing_us >= _WORTH_NAMING * timer.total_us:
        causes.append("time spent on other calls in flight")
    if calls := sum(point.calls for point in bandwidth.points if point.warmup):
        causes.append(counted(calls, "warm-up call"))
    return " and ".join(filter(None, (", ".join(causes[:-1]), *causes[-1:])))


def _verdict(bandwidth: Bandwidth) -> str:
    if bandwidth.yardstick is None:
        return "To judge the rate, give the link's speed, or save an nccl-tests log or the probe's result with the run."
    if bandwidth.yardstick_pct is None:
        return f"These sizes lie outside those of {bandwidth.yardstick.label}."
    return f"Size for size, the transfers reach {bandwidth.yardstick_pct:,.0f}% of {bandwidth.yardstick.label}."
