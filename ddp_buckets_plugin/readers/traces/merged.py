"""Files that merge the traces of several ranks, with each event's rank in its ``args``, as TraceLens writes them."""

from collections import defaultdict

import msgspec
from msgspec import Raw, Struct

from ddp_buckets_plugin.model.record import RECORD_KEY
from ddp_buckets_plugin.readers.traces.collector import Collector
from ddp_buckets_plugin.readers.traces.events import ArgsDecoder, Batch, decode_batch
from ddp_buckets_plugin.readers.traces.header import MAX_WORLD_SIZE

#: A merged file may keep the top-level keys of its first trace, and these hold only for that rank.
_KEYS_OF_ONE_RANK = (RECORD_KEY, "host_name")


class _RankArgs(Struct, gc=False):
    rank: int | None = None


_rank_args = ArgsDecoder(_RankArgs)
_split_array = msgspec.json.Decoder(list[Raw]).decode


def names_ranks(batch: Batch) -> bool:
    """Say whether every span of a batch states its rank. Kineto's own never do."""
    spans = (event.args for event in batch.events if event.cat and event.dur is not None)
    states_rank = (_rank_args([args])[0].rank is not None for args in spans)
    return next(states_rank, False) and all(states_rank)


def batches_by_rank(batch: Batch) -> dict[int, Batch]:
    """Events without a rank only name and order the rows of a viewer, and are left out."""
    texts: defaultdict[int, list[Raw]] = defaultdict(list)
    for args, text in zip(_rank_args([event.args for event in batch.events]), _split_array(batch.text), strict=True):
        if args.rank is not None and 0 <= args.rank < MAX_WORLD_SIZE:
            texts[args.rank].append(text)
    return {rank: own for rank in texts if (own := decode_batch(b"[%b]" % b",".join(texts[rank])))}


def least_world_size(ranks: dict[int, Collector]) -> int:
    """The file may hold only some of the job's ranks, which shows where a call's group is larger."""
    sizes = (args.group_size or 0 for collected in ranks.values() for args in collected.calls.values())
    return max(max(ranks) + 1, max((size for size in sizes if size <= MAX_WORLD_SIZE), default=0))


def shared_members(members: dict[str, bytes]) -> dict[str, bytes]:
    return {key: value for key, value in members.items() if key not in _KEYS_OF_ONE_RANK}
