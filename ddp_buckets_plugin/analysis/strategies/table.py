"""Every strategy. A trace has the first that recognises it, and a run the first that any of its ranks has."""

from collections.abc import Collection

from ddp_buckets_plugin.analysis.strategies.ddp.strategy import DDP
from ddp_buckets_plugin.analysis.strategies.plain import DATA_PARALLEL, OTHER_DISTRIBUTED, SINGLE_PROCESS
from ddp_buckets_plugin.analysis.strategies.strategy import Strategy
from ddp_buckets_plugin.model.trace import Trace

STRATEGIES = (
    DDP,
    DATA_PARALLEL,
    OTHER_DISTRIBUTED,
    SINGLE_PROCESS,
)


def strategy_of(trace: Trace) -> Strategy:
    return next(strategy for strategy in STRATEGIES if strategy.recognises(trace))


def strategy_among(names: Collection[str]) -> Strategy:
    return next(strategy for strategy in STRATEGIES if strategy.name in names)
