"""Every strategy. A trace has the first that recognises it, and a run the first that any of its ranks has.

Those that send no buckets are declared here too.
"""

from collections.abc import Collection

from msgspec.structs import replace

from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.strategies.ddp.strategy import DDP
from ddp_buckets_plugin.strategies.manual import MANUAL
from ddp_buckets_plugin.strategies.sharded.by_hand import SHARDED_BY_HAND
from ddp_buckets_plugin.strategies.sharded.deepspeed import DEEPSPEED
from ddp_buckets_plugin.strategies.sharded.fsdp import FSDP1, FSDP2
from ddp_buckets_plugin.strategies.sharded.megatron import MEGATRON
from ddp_buckets_plugin.strategies.sharded.zero import ZERO_REDUNDANCY
from ddp_buckets_plugin.strategies.strategy import Strategy, passes_and_traffic

DATA_PARALLEL = Strategy(
    name="data_parallel",
    id="data_parallel",
    recognises=lambda trace: any(phase.kind == "data_parallel_forward" for phase in trace.phases),
    splits_batch_over="GPU",
)


def _communicates(trace: Trace) -> bool:
    return bool(trace.collectives or len(trace.communication.start_us))


def _recover_unknown(trace: Trace) -> Reduction:
    """A job whose ranks hold different parts of the model is not one to wrap in DDP."""
    reduction = passes_and_traffic(trace)
    is_split = reduction.axes.is_split or any(call.operation == "reduce_scatter" for call in trace.collectives)
    return replace(reduction, wrappers=()) if is_split else reduction


def strategy_of(trace: Trace) -> Strategy:
    return next(strategy for strategy in STRATEGIES if strategy.recognises(trace))


def strategy_among(names: Collection[str]) -> Strategy:
    return next(strategy for strategy in STRATEGIES if strategy.name in names)


OTHER_DISTRIBUTED = Strategy(name="other_distributed", id=None, recognises=_communicates, recover=_recover_unknown)

SILENT_RANKS = Strategy(name="silent", id="none", recognises=lambda trace: (trace.header.world_size or 1) > 1)
SINGLE_PROCESS = Strategy(name="single_process", id="none", recognises=lambda _: True, replayable=True)

STRATEGIES = (
    ZERO_REDUNDANCY,
    DDP,
    DATA_PARALLEL,
    FSDP2,
    FSDP1,
    DEEPSPEED,
    MEGATRON,
    SHARDED_BY_HAND,
    MANUAL,
    OTHER_DISTRIBUTED,
    SILENT_RANKS,
    SINGLE_PROCESS,
)
