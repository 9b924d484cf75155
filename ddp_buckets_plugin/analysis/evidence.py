"""A run with the two results that every other analysis starts from."""

from msgspec import Struct

from ddp_buckets_plugin.analysis.buckets.recovery import recover_reduction
from ddp_buckets_plugin.analysis.communication.matching import Matching, match_collectives
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.run import Assumptions, Run


class Evidence(Struct, frozen=True, kw_only=True):
    run: Run
    assumptions: Assumptions
    #: By rank.
    reductions: dict[int, Reduction]
    matching: Matching

    @property
    def reference_rank(self) -> int:
        """The rank that speaks for the run: the lowest of those whose trace tells the most. Needs a trace."""

        def worth(rank: int) -> tuple[bool, bool, bool, int]:
            trace, buckets = self.run.traces[rank], self.reductions[rank].buckets
            return trace.complete, any(bucket.slots for bucket in buckets), trace.record is not None, -rank

        return max(self.run.traces, key=worth)


def gather_evidence(run: Run, assumptions: Assumptions | None = None) -> Evidence:
    return Evidence(
        run=run,
        assumptions=assumptions or Assumptions(),
        reductions={rank: recover_reduction(trace) for rank, trace in run.traces.items()},
        matching=match_collectives(run),
    )
