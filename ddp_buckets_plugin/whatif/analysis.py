"""A run with all that is worked out about it."""

from functools import cached_property

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.model.statistics import LEAST_NOISE
from ddp_buckets_plugin.questions.facts import Facts, find_facts
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.whatif.bucket_settings import BetterSetting, better_settings
from ddp_buckets_plugin.whatif.memory.fitter import Fitter
from ddp_buckets_plugin.whatif.memory.graph_fitter import GraphFitter
from ddp_buckets_plugin.whatif.planner import Planner
from ddp_buckets_plugin.whatif.scale import Scaler
from ddp_buckets_plugin.whatif.split import BatchSplit, split_by_speed


class Analysis:
    """Each part is made when it is first needed, and kept with the run, so that a slider's questions are quick."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence

    @cached_property
    def facts(self) -> Facts:
        return find_facts(self.evidence)

    @cached_property
    def planner(self) -> Planner:
        """Needs a trace."""
        return Planner(self.facts)

    @cached_property
    def fitter(self) -> Fitter:
        return (GraphFitter if self.planner.trace.replays_graphs else Fitter)(self.planner)

    @cached_property
    def scaler(self) -> Scaler:
        return Scaler(self.planner, self.fitter)

    def largest_batch(self, rank: RankReport | None = None) -> int | None:
        """Return the batch that is sure to run under the run's own settings, on one rank or on all."""
        if not (self.facts.traced and any(one.memory.capacity_bytes for one in self.facts.ranks)):
            return None
        fitter = self.fitter
        is_known = not fitter.why_no_promise(fitter.current) and (rank is None or rank.memory.capacity_bytes)
        return fitter.largest_batch(fitter.current, rank) if is_known else None

    @cached_property
    def split(self) -> BatchSplit:
        return split_by_speed(self.facts, self.largest_batch)

    @cached_property
    def better_settings(self) -> list[BetterSetting]:
        # No setting can gain more than what is exposed, and planning takes time.
        facts = self.facts
        is_exposed = facts.share_of_step(facts.communication.exposed_us) > LEAST_NOISE
        return better_settings(self.planner) if facts.uses_ddp and is_exposed and not facts.sync.cause else []
