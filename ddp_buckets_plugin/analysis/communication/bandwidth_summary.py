"""Say in words what a bandwidth chart shows."""

from ddp_buckets_plugin.analysis.communication.operations import SEND_RECV, SYMMETRIC
from ddp_buckets_plugin.model.units import counted, format_bytes, format_rate, format_time
from ddp_buckets_plugin.schema.communication import Bandwidth, SizePoint

#: A reading is worth a sentence when it is this far from the true rate.
_MISLEADING = 0.8


def describe_bandwidth(bandwidth: Bandwidth, operation: str, rate_as_called: float | None) -> str:
    """``rate_as_called`` is bytes over the whole duration of the calls, with waiting and warm-up."""
    steady = [point for point in bandwidth.points if not point.warmup]
    largest = steady[-1]
    overall = sum(p.calls * p.size_bytes for p in steady) / sum(p.calls * p.time_us for p in steady) * 1e6
    sentences = [_rate(bandwidth, largest)]
    if bandwidth.lower_bound:
        sentences.append("Ranks are missing, so that may include waiting for them: add their traces.")
    elif rate_as_called and rate_as_called < _MISLEADING * overall:
        sentences.append(
            f"A timer around the calls would read {format_rate(rate_as_called)}, because it also counts waiting "
            f"for {'the other rank' if bandwidth.group_size == 2 else 'other ranks'}{_warmup(bandwidth)}."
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


def _warmup(bandwidth: Bandwidth) -> str:
    calls = sum(point.calls for point in bandwidth.points if point.warmup)
    return f" and {counted(calls, 'warm-up call')}" if calls else ""


def _verdict(bandwidth: Bandwidth) -> str:
    if bandwidth.yardstick is None:
        return "To judge that, give the link's speed, or put an nccl-tests log or the probe's result in this folder."
    if bandwidth.yardstick_pct is None:
        return f"These sizes lie outside those of {bandwidth.yardstick.label}."
    return f"Size for size, that is {bandwidth.yardstick_pct:,.0f}% of {bandwidth.yardstick.label}."
