"""All that a run's files show, for the planner and the findings to start from."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.history import gather_history
from ddp_buckets_plugin.job.roster import Roster
from ddp_buckets_plugin.job.step_table import StepTable
from ddp_buckets_plugin.model.crash import Snapshot
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.record import FRAMEWORKS
from ddp_buckets_plugin.questions.communication.buckets import time_buckets
from ddp_buckets_plugin.questions.communication.operations import operation_stats
from ddp_buckets_plugin.questions.communication.summary import summarise_communication
from ddp_buckets_plugin.questions.communication.traffic import SideTraffic, TrafficKind, side_traffic
from ddp_buckets_plugin.questions.ending.judgement import judge_ending, scene_of
from ddp_buckets_plugin.questions.history.memory import judge_growth
from ddp_buckets_plugin.questions.history.replicas import follow_sync
from ddp_buckets_plugin.questions.history.summary import summarise_history
from ddp_buckets_plugin.questions.memory.account import MemoryAccount, account_memory
from ddp_buckets_plugin.questions.parallelism import measure_parallelism
from ddp_buckets_plugin.questions.sync import allow_for_join, allow_for_local_sgd, allow_for_skipped_updates, judge_sync
from ddp_buckets_plugin.questions.time.delays import Delays
from ddp_buckets_plugin.questions.time.steps import Pace, describe_steps, measure_pace, steps_of, typical_step
from ddp_buckets_plugin.questions.transport import summarise_logs
from ddp_buckets_plugin.rank.summary import RankSummary
from ddp_buckets_plugin.schema.buckets import Buckets
from ddp_buckets_plugin.schema.communication import Communication, OperationStats, StepTimes
from ddp_buckets_plugin.schema.figures import Figures, RankReport
from ddp_buckets_plugin.schema.sync import Sync
from ddp_buckets_plugin.strategies.sharded.units import describe_sharding


class Facts(Figures, frozen=True, kw_only=True):
    """The figures as yet without their sentences, and what they were worked out from."""

    evidence: Evidence
    pace: Pace
    #: None without a table of steady steps.
    delays: Delays | None
    side_traffic: dict[TrafficKind, SideTraffic]
    account: MemoryAccount

    @property
    def table(self) -> StepTable | None:
        return self.evidence.timing.table

    @property
    def is_untraced(self) -> bool:
        """Whether it rests on a log, dumps, a snapshot or a capture alone."""
        known = (self.ranks, self.gpus, self.history, self.memory.out_of_memory, self.ending.evidence, self.logs.hosts)
        return not self.traced and any(known)

    @property
    def framework(self) -> str | None:
        """The one of ``FRAMEWORKS`` that drives the job."""
        if not self.traced:
            return None
        trace = self.evidence.reference.trace
        recorded = [*(one.framework for one in trace.record.wrappers), trace.record.framework] if trace.record else []
        return next((name for name in recorded if name in FRAMEWORKS), trace.marks.framework)

    @property
    def outgrew_its_trace(self) -> bool:
        """Whether the launcher saw it ask for more than its GPU has, after the traced steps."""
        is_too_large = any(one.cause == "too_large" and not one.survived for one in self.memory.out_of_memory)
        if not (is_too_large and self.traced and (steps := self.evidence.reference.trace.steps)):
            return False
        return any(one.job and one.job.steps > steps[-1].number for one in self.evidence.run.all_of(Snapshot))

    @property
    def has_replicas(self) -> bool:
        return self.traced and (self.parallelism.data != 1 or self.sync.status != "synced")

    def share_of_step(self, time_us: float | None) -> float:
        """Return the share that limits are set against."""
        return time_us / self.pace.step_us if time_us and self.pace.step_us else 0.0


def find_facts(evidence: Evidence) -> Facts:
    run, strategy, table = evidence.run, evidence.strategy, evidence.timing.table
    roster, job = Roster(run), gather_history(run)
    account, steps = account_memory(evidence, roster, job), describe_steps(evidence)
    ranks = tuple(_rank_report(evidence, rank, account) for rank in account.ranks)
    delays = Delays(table, any(own.has_kernels for own in run.ranks.values())) if table else None
    buckets, sharding = Buckets(), None
    if strategy:
        trace, reduction = evidence.reference.trace, evidence.reference.reduction
        buckets, sharding = strategy.layout(trace, reduction, evidence.assumptions), describe_sharding(trace, reduction)
        if evidence.split.data == 1 and not (buckets.observed or reduction.has_reducer):
            buckets, sharding = replace(buckets, unknown={}), None
        if buckets.observed or reduction.has_reducer:
            buckets = replace(buckets, rank=evidence.reference_rank)
    sync, memory, history = judge_sync(evidence), account.summary, None
    if job:
        sync, history = follow_sync(job, evidence, sync), summarise_history(job, evidence)
        memory = replace(
            memory, growth=judge_growth(job, memory.growth, steps[-1].number if steps else 0, account.ranks)
        )
    sync = allow_for_local_sgd(sync, evidence, job)
    scene = scene_of(run, roster)
    ending = judge_ending(scene, buckets.observed, account.summary.out_of_memory)
    if ending.status == "finished" and evidence.split.data != 1:
        sync = allow_for_skipped_updates(sync, scene.states.values())
    sync = allow_for_join(sync, evidence, job)
    # The gradients that wait in a bucket for an unused parameter reach no collective, through no fault of their own.
    is_in_window = ending.step is None or any(step.number == ending.step for step in steps)
    if ending.cause == "unused" and sync.status == "diverging" and is_in_window:
        sync = Sync(reason="unfinished")
    return Facts(
        name=run.name,
        world_size=run.world_size if strategy else roster.world_size or scene.stated_size,
        traced=strategy is not None,
        backend=run.ranks[evidence.reference_rank].header.backend if strategy else None,
        strategy=strategy.id if strategy else None,
        parallelism=measure_parallelism(evidence),
        problems=(*run.problems, *_missing_shapes(evidence), *evidence.matching.problems, *account.problems),
        steps=steps,
        ending=ending,
        sync=sync,
        buckets=buckets,
        sharding=sharding,
        communication=summarise_communication(evidence, ranks, delays) if strategy else Communication(),
        memory=memory,
        history=history,
        logs=summarise_logs(run, roster),
        ranks=ranks,
        gpus=account.gpus,
        evidence=evidence,
        pace=measure_pace(evidence, steps),
        delays=delays,
        side_traffic=side_traffic(evidence),
        account=account,
    )


def _rank_report(evidence: Evidence, rank: int, account: MemoryAccount) -> RankReport:
    """A rank of a run without traces is known from its allocator's snapshot."""
    own, timed = evidence.run.ranks.get(rank), evidence.timing.ranks.get(rank)
    memory, placement, numbers = account.ranks[rank], account.placements[rank], evidence.timing.typical.get(rank, [])
    operations = operation_stats(evidence.matching, rank, own) if own else ()
    typical = typical_step(timed, numbers) if timed else None
    unknown, stages = _why_untimed(own, operations, typical), evidence.split.stages
    if own and own.bucket_count and stages.get(rank) != stages.get(evidence.reference_rank):
        unknown["bucket_times"] = Reason.BUCKETS_OF_ONE_STAGE
    has_times = own and unknown.get("bucket_times") != Reason.BUCKETS_OF_ONE_STAGE
    return RankReport(
        rank=rank,
        file=own.file if own else memory.snapshot.file if memory.snapshot else "",
        complete=own is None or own.complete,
        host=placement.host,
        pid=placement.pid,
        gpu=placement.gpu,
        device_name=placement.device_name,
        batch_size=own.batch_size if own else None,
        overlap_pct=own.overlap_pct if own and own.complete else None,
        communication=operations,
        typical_step=typical,
        steps=steps_of(timed) if timed else (),
        bucket_times=time_buckets(evidence.matching, rank, own, set(numbers)) if own and has_times else (),
        memory=memory,
        unmatched_kernels=own.stray_kernels if own else 0,
        unknown=unknown,
    )


def _why_untimed(
    own: RankSummary | None, operations: Sequence[OperationStats], typical: StepTimes | None
) -> dict[str, str]:
    if own is None:
        return dict.fromkeys(("overlap_pct", "typical_step"), Reason.NO_TRACE)
    if not own.complete:
        return dict.fromkeys(("overlap_pct", "typical_step", "wait_us", "bucket_times"), Reason.TRUNCATED)
    unknown = {}
    if own.overlap_pct is None:
        reasons = (row.unknown.get("total_latency_us") for row in operations)
        unknown["overlap_pct"] = next(filter(None, reasons), Reason.NO_KNOWN_COMMUNICATION)
    if typical is None:
        without_steps = Reason.GPU_ONLY if own.is_gpu_only else Reason.NO_STEPS
        unknown["typical_step"] = Reason.NO_KERNELS if own.steps else without_steps
    elif typical.wait_us is None:
        unknown["wait_us"] = unknown.get("overlap_pct", Reason.WAIT_NEEDS_RANKS)
    return unknown


def _missing_shapes(evidence: Evidence) -> Iterator[Problem]:
    bare = [own for own in evidence.run.ranks.values() if own.complete and not (own.has_shapes or own.is_gpu_only)]
    if bare:
        lacks = "the sizes of some collectives" if all(own.has_record for own in bare) else "parameters and some sizes"
        budget = ", or give the launcher a larger budget" if all(own.has_record for own in bare) else ""
        message = (
            f"The profiler did not record tensor shapes, so {lacks} are unknown. Set `record_shapes=True`{budget}."
        )
        yield ProblemKind.NO_SHAPES.at(bare[0].file if len(bare) == 1 else None, message)
    if evidence.strategy and (reason := evidence.reference.reduction.unknown or evidence.reference.reduction.omissions):
        yield ProblemKind.LAYOUT_UNKNOWN.at(None, reason)
