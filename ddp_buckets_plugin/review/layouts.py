"""Two bucket layouts aligned parameter by parameter."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.units import counted, format_bytes
from ddp_buckets_plugin.schema.buckets import Bucket, Parameter
from ddp_buckets_plugin.schema.comparison import BucketFlow, MovedParameter

#: Unrelated parameters share a few shapes by chance; below this share of the parameters no alignment is shown.
_RELATED_SHARE = 0.5


class Alignment(Struct, frozen=True, kw_only=True):
    summary: str
    flows: tuple[BucketFlow, ...] = ()
    moved: tuple[MovedParameter, ...] = ()
    caveat: str | None = None


class _Place(NamedTuple):
    position: int
    bucket: int
    dtype: str | None
    parameter: Parameter


_Pair = tuple[_Place, _Place]

#: From the surest identity to the loosest. Parameters with equal keys pair up in launch order.
_IDENTITIES: tuple[Callable[[_Place], Hashable], ...] = (
    lambda place: place.parameter.name and (place.parameter.name, place.parameter.shape),
    lambda place: (place.parameter.shape, place.dtype),
    lambda place: (place.parameter.shape,),
)


def align_layouts(base: Sequence[Bucket], run: Sequence[Bucket]) -> Alignment:
    counts = _counts_phrase(len(base), len(run))
    before, after = _places(base), _places(run)
    if not base or not run:
        return Alignment(summary=f"{counts}.")
    if not before or not after:
        return _by_size(base, run, counts)
    pairs = _pair_up(before, after)
    if len(pairs) < _RELATED_SHARE * max(len(before), len(after)):
        return Alignment(summary=f"{counts}; their parameters are too unlike to align.")
    flows = _flows(pairs)
    moved = _moved(pairs, flows)
    change = f"{_model_size([new for _, new in moved])} moved to another bucket" if moved else "no parameter moved"
    return Alignment(
        summary=f"{counts}; {change}.",
        flows=flows,
        moved=tuple(
            MovedParameter(parameter=_best_known(old, new), base_bucket=old.bucket, run_bucket=new.bucket)
            for old, new in moved
        ),
    )


def _counts_phrase(before: int, after: int) -> str:
    if before == after:
        return f"Both have {counted(after, 'bucket')}" if after else "Neither run shows buckets"
    if not before or not after:
        return f"Only the {'base' if before else 'run'} shows buckets, {before or after:,} of them"
    return f"{counted(before, 'bucket')} became {after:,}"


def _by_size(base: Sequence[Bucket], run: Sequence[Bucket], counts: str) -> Alignment:
    sizes = [bucket.bytes for bucket in base]
    alike = None not in sizes and sizes == [bucket.bytes for bucket in run]
    return Alignment(
        summary=f"{counts}, equal in size." if alike else f"{counts}.",
        caveat="Which parameters moved is unknown: profile both runs with `record_shapes=True`.",
    )


def _places(buckets: Sequence[Bucket]) -> list[_Place]:
    """List the parameters in launch order, or none unless every bucket shows its own."""
    if not all(bucket.parameters for bucket in buckets):
        return []
    members = ((index, bucket.dtype, each) for index, bucket in enumerate(buckets) for each in bucket.parameters)
    return [_Place(position, *member) for position, member in enumerate(members)]


def _pair_up(before: list[_Place], after: list[_Place]) -> list[_Pair]:
    partner: dict[int, _Place] = {}
    for identity in _IDENTITIES:
        taken = {place.position for place in partner.values()}
        waiting: dict[Hashable, deque[_Place]] = defaultdict(deque)
        for place in after:
            if place.position not in taken and (key := identity(place)):
                waiting[key].append(place)
        for place in before:
            if place.position not in partner and (queue := waiting.get(identity(place))):
                partner[place.position] = queue.popleft()
    return [(place, partner[place.position]) for place in before if place.position in partner]


def _flows(pairs: list[_Pair]) -> tuple[BucketFlow, ...]:
    sizes: dict[tuple[int, int], list[int]] = defaultdict(list)
    for old, new in pairs:
        sizes[old.bucket, new.bucket].append(new.parameter.bytes or 0)
    return tuple(
        BucketFlow(base_bucket=old, run_bucket=new, bytes=sum(members), parameter_count=len(members))
        for (old, new), members in sorted(sizes.items())
    )


def _moved(pairs: list[_Pair], flows: Sequence[BucketFlow]) -> list[_Pair]:
    """A bucket that keeps its contents under a new number has not moved them."""
    outlets = Counter(flow.base_bucket for flow in flows)
    inlets = Counter(flow.run_bucket for flow in flows)
    return [
        (old, new) for old, new in pairs if old.bucket != new.bucket and outlets[old.bucket] * inlets[new.bucket] > 1
    ]


def _best_known(old: _Place, new: _Place) -> Parameter:
    parameter = new.parameter
    return replace(
        parameter, name=parameter.name or old.parameter.name, module=parameter.module or old.parameter.module
    )


def _model_size(places: Sequence[_Place]) -> str:
    size_bytes = sum(place.parameter.bytes or 0 for place in places)
    return counted(len(places), "parameter") + (f" ({format_bytes(size_bytes)})" if size_bytes else "")
