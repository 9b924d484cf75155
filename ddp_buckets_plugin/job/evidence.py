"""A run with what every analysis starts from."""

from msgspec import Struct

from ddp_buckets_plugin.job.matching import Matching, match_collectives
from ddp_buckets_plugin.job.parallelism import JobSplit, find_split
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.job.timing import Timing, time_steps
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.rank.summary import RankDetail
from ddp_buckets_plugin.strategies.registry import strategy_among
from ddp_buckets_plugin.strategies.strategy import Strategy


class Evidence(Struct, frozen=True, kw_only=True):
    run: Run
    assumptions: Assumptions
    matching: Matching
    split: JobSplit
    timing: Timing
    #: None for a run without a trace.
    strategy: Strategy | None
    #: The rank that speaks for the run: the lowest of those whose trace tells the most.
    reference_rank: int

    @property
    def reference(self) -> RankDetail:
        """Needs a trace."""
        return self.run.detail(self.reference_rank)


def gather_evidence(run: Run, assumptions: Assumptions | None = None) -> Evidence:
    def worth(rank: int) -> tuple[bool, bool, bool, int]:
        own = run.ranks[rank]
        return own.complete, own.knows_parameters, own.has_record, -rank

    matching = match_collectives(run)
    split = find_split(run, matching)
    return Evidence(
        run=run,
        assumptions=assumptions or Assumptions(),
        matching=matching,
        split=split,
        timing=time_steps(run, matching, split),
        strategy=strategy_among({own.strategy for own in run.ranks.values()}) if run.ranks else None,
        reference_rank=max(run.ranks, key=worth, default=0),
    )
