"""What a chart of bandwidth by message size shows, in sentences."""

from msgspec.structs import replace

from ddp_buckets_plugin.model.collective import PACKET_BYTES
from ddp_buckets_plugin.model.limits import NOTABLE_SHARE, SAME_RATE_SHARE
from ddp_buckets_plugin.model.units import counted, format_bytes, format_gbit, format_rate, format_time, listed
from ddp_buckets_plugin.schema.communication import Bandwidth, SizePoint, TimerReading


def describe_bandwidth(bandwidth: Bandwidth) -> Bandwidth:
    summary, *notes = _sentences(bandwidth)
    return replace(bandwidth, summary=summary, notes=tuple(notes))


def _sentences(bandwidth: Bandwidth) -> list[str]:
    steady = [point for point in bandwidth.points if not point.warmup]
    largest = steady[-1]
    if largest.size_bytes <= PACKET_BYTES:
        return _latency_only(bandwidth, largest)
    overall = sum(p.calls * p.size_bytes for p in steady) / sum(p.calls * p.time_us for p in steady) * 1e6
    timer = bandwidth.timer
    as_timed = timer.size_bytes / timer.total_us * 1e6 if timer else overall
    sentences = [_rate(bandwidth, largest)]
    if bandwidth.lower_bound:
        sentences.append("Ranks are missing, so that may include waiting for them: add their traces.")
    elif timer and as_timed < SAME_RATE_SHARE * overall and (extras := _counted_by_timer(bandwidth, timer)):
        sentences.append(
            f"A timer around the calls would read {format_rate(as_timed)}, because it also counts {extras}."
        )
    fit = None if bandwidth.lower_bound else bandwidth.fit
    if fit and fit.latency_us and steady[0].size_bytes < (half_bytes := fit.latency_us * fit.algbw_bytes_per_s / 1e6):
        sentences.append(
            f"Below {format_bytes(half_bytes)} a message is mostly latency, {format_time(fit.latency_us)} a call."
        )
    return [*sentences, _verdict(bandwidth)]


def _rate(bandwidth: Bandwidth, point: SizePoint) -> str:
    gbit, where = format_gbit(point.busbw_bytes_per_s), " within a host" if bandwidth.within_host else ""
    if point.busbw_bytes_per_s != point.algbw_bytes_per_s:
        gbit = f"bus bandwidth {format_rate(point.busbw_bytes_per_s)}, or {gbit}"
    return (
        f"`{bandwidth.name}`{where} moves its largest messages, of {format_bytes(point.size_bytes)}, at "
        f"{'no less than ' if bandwidth.lower_bound else ''}{format_rate(point.algbw_bytes_per_s)} ({gbit})."
    )


def _latency_only(bandwidth: Bandwidth, point: SizePoint) -> list[str]:
    sentences = [
        f"`{bandwidth.name}` takes {'up to ' if bandwidth.lower_bound else ''}{format_time(point.time_us)} for its "
        f"largest messages, of {format_bytes(point.size_bytes)}.",
        "They are too small to show the link's bandwidth.",
    ]
    return [*sentences, _verdict(bandwidth)] if bandwidth.yardstick else sentences


def _counted_by_timer(bandwidth: Bandwidth, timer: TimerReading) -> str:
    causes = []
    if timer.waiting_us >= NOTABLE_SHARE * timer.total_us:
        causes.append(f"waiting for {'the other rank' if bandwidth.group_size == 2 else 'other ranks'}")
    if timer.sharing_us >= NOTABLE_SHARE * timer.total_us:
        causes.append("time spent on other calls in flight")
    if calls := sum(point.calls for point in bandwidth.points if point.warmup):
        causes.append(counted(calls, "warm-up call"))
    return listed(causes)


def _verdict(bandwidth: Bandwidth) -> str:
    if bandwidth.yardstick is None:
        return "To judge the rate, give the link's speed, or save an nccl-tests log or the probe's result with the run."
    if bandwidth.yardstick_pct is None and bandwidth.yardstick.source == "nominal":
        return "Such small messages are nearly all latency, of which the link's speed says nothing."
    if bandwidth.yardstick_pct is None:
        return f"These sizes lie outside those of {bandwidth.yardstick.label}."
    return f"Size for size, the transfers reach {bandwidth.yardstick_pct:,.0f}% of {bandwidth.yardstick.label}."
