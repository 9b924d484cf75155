"""DDP's options, from the record or from the marks that they leave in a trace."""

from collections.abc import Sequence

from msgspec import Struct

from ddp_buckets_plugin.analysis.buckets.cutting import Cut
from ddp_buckets_plugin.analysis.buckets.patterns import PassEvents
from ddp_buckets_plugin.model.trace import Trace


class Options(Struct, frozen=True, kw_only=True):
    bucket_views: bool | None = None
    find_unused_parameters: bool | None = None
    static_graph: bool | None = None
    accumulates: bool = False


def read_options(trace: Trace, passes: Sequence[tuple[PassEvents, Cut]]) -> Options:
    synced = [(events.pattern, cut) for events, cut in passes if cut.buckets]
    lengths = {len(pattern.tensors) for pattern, _ in synced}
    accumulates = any(
        cut.method == "nothing_sent" and not events.pattern.copied_back and len(events.pattern.tensors) in lengths
        for events, cut in passes
    )
    if trace.record and (wrappers := trace.record.wrappers):
        return Options(
            bucket_views=all(wrapper.gradient_as_bucket_view for wrapper in wrappers),
            find_unused_parameters=any(wrapper.find_unused_parameters for wrapper in wrappers),
            static_graph=any(wrapper.static_graph for wrapper in wrappers),
            accumulates=accumulates,
        )
    if not synced:
        return Options()
    maps = [pattern.calls[index] for pattern, cut in synced for index in cut.used_maps]
    searches = any(pattern.searched_unused for pattern, _ in synced) or any(call.in_hook for call in maps)
    # Without the search, only a static graph gets by with parameters that have no gradient.
    has_unused = any(slot.ready is None for bucket in synced[-1][1].buckets for slot in bucket.slots)
    static = not searches and (has_unused or bool(maps))
    # Releases that list their process groups all mark the copy back, so there its absence means that there is none.
    copies_back = any(pattern.copied_back for pattern, _ in synced)
    return Options(
        bucket_views=False if copies_back else (bool(trace.header.groups) or None),
        find_unused_parameters=None if static else searches,
        static_graph=True if static else (False if searches else None),
        accumulates=accumulates,
    )
