"""The link and the device as the run shows them, and what they come to under given settings."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.planning.cost import LinkCost, bus_gbit, fit_cost, nominal_cost
from ddp_buckets_plugin.analysis.planning.rates import measure_copying, measure_transfers
from ddp_buckets_plugin.analysis.planning.replay import Conditions
from ddp_buckets_plugin.schema.plan import WhatIf

#: A quantity to take at the bad end of what the run allows.
Doubt = Literal["rate", "latency", "drag"]

#: The size of the job that a trace of one process is planned for. From 8 on, a ring's traffic hardly grows.
_ASSUMED_RANKS = 8
#: Gloo has two worker threads; NCCL has one stream.
_GLOO_CHANNELS = 2
#: High but common latencies, for the uncertainty alone.
_HIGH_GLOO_LATENCY_US = 3000.0
_HIGH_NCCL_LATENCY_US = 200.0
#: Without every rank's trace, a transfer's time may still hold waiting.
_RATE_DOUBT_WITH_RANKS_MISSING = 0.3
#: A compressing hook reads and writes a bucket twice, each time three quarters of the bytes that a copy does.
_COPIES_TO_COMPRESS = 1.5
#: The CPU time of sending, receiving and summing a byte over TCP, in copies of it. A trace does not show this; it
#: was fitted with benchmarks/planner.py, where the ranks leave no core idle.
_COPIES_TO_SEND = 24
#: The shares by which a fitted latency and that CPU time may be off.
_LATENCY_DOUBT = 0.25
_DRAG_DOUBT = 0.5


class Hardware(Struct, frozen=True, kw_only=True):
    ranks: int
    ranks_missing: bool
    #: None when no transfer was timed.
    cost: LinkCost | None
    #: What the user says of the link, else the bus bandwidth that it reached.
    link_gbit: float | None
    copy_us_per_byte: float | None
    on_gloo: bool
    on_cpu: bool

    def conditions(self, settings: WhatIf, doubt: Doubt | None = None) -> Conditions:
        """Needs a measured cost or a link speed in ``settings``."""
        link_gbit = settings.link_gbit or 1.0
        cost = self.cost or nominal_cost(link_gbit, self.ranks)
        # A new link is taken to reach the same share of its speed as the measured one.
        speedup = link_gbit / self.link_gbit if self.cost and self.link_gbit else 1.0
        latency_us = cost.latency_us or 0.0
        if doubt == "latency":
            high_us = _HIGH_GLOO_LATENCY_US if self.on_gloo else _HIGH_NCCL_LATENCY_US
            latency_us = max((1 + _LATENCY_DOUBT) * latency_us, high_us)
        copy_us = self.copy_us_per_byte or 0.0
        # A transfer that shares a core with the backward pass gets at most half of it.
        drag_us = min(_COPIES_TO_SEND * copy_us, cost.us_per_byte / 2) if self.on_cpu and self.cost else 0.0
        drag_us *= 1 + _DRAG_DOUBT * (doubt == "drag")
        return Conditions(
            latency_us=latency_us,
            us_per_byte=max(drag_us, cost.us_per_byte / speedup) * (1 + cost.rate_doubt * (doubt == "rate")),
            channels=_GLOO_CHANNELS if self.on_gloo else 1,
            compress=bool(settings.compress),
            copy_us_per_byte=copy_us * ((not settings.bucket_views) + _COPIES_TO_COMPRESS * bool(settings.compress)),
            drag_us_per_byte=drag_us,
        )


def measure_hardware(evidence: Evidence, has_peers: bool) -> Hardware:
    run, trace = evidence.run, evidence.run.traces[evidence.reference_rank]
    ranks = run.world_size if has_peers and run.world_size else _ASSUMED_RANKS
    ranks_missing = has_peers and sum(each.complete for each in run.traces.values()) < ranks
    on_gloo = has_peers and (trace.header.backend == "gloo" or not trace.has_kernels)
    cost = fit_cost(measure_transfers(evidence, shared_link=on_gloo)) if has_peers else None
    if cost and ranks_missing:
        cost = replace(cost, rate_doubt=max(cost.rate_doubt, _RATE_DOUBT_WITH_RANKS_MISSING))
    return Hardware(
        ranks=ranks,
        ranks_missing=ranks_missing,
        cost=cost,
        link_gbit=evidence.assumptions.link_gbit or (bus_gbit(cost, ranks) if cost else None),
        copy_us_per_byte=measure_copying(evidence),
        on_gloo=on_gloo,
        on_cpu=not trace.has_kernels,
    )
