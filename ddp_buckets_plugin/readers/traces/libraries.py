"""The marks that sharding libraries leave in a trace. Only FSDP labels its work; the others are known by names."""

import re
from collections import Counter
from functools import lru_cache
from typing import cast, get_args

from msgspec.structs import replace

from ddp_buckets_plugin.model.trace import Label, LabelKind, Library, LibraryMarks, TraceHeader
from ddp_buckets_plugin.readers.traces.collector import MAX_NAME
from ddp_buckets_plugin.readers.traces.host import HostEvents, Spans
from ddp_buckets_plugin.readers.traces.vocabulary import AVERAGER, EventKind

#: In the names of labels, autograd functions, Python frames and process groups.
_LIBRARY = re.compile(
    r"(?P<fsdp2>FSDP::)"
    r"|(?P<fsdp>FullyShardedDataParallel\._)"
    r"|(?P<deepspeed3>LinearFunctionForZeroStage3|PreBackwardFunctionForModule|PostBackwardFunctionModule)"
    r"|(?P<deepspeed>(\S*/)?deepspeed/runtime/zero/stage|Optimizer\.step#DeepSpeed)"
    r"|(?P<megatron>(\S*/)?megatron/core/(distributed|optimizer|pipeline_parallel)/|DATA_PARALLEL_GROUP_WITH_CP"
    r"|LinearWithGradAccumulationAndAsyncCommunication|_VocabParallelCrossEntropy)"
    r"|(?P<flattening>aten::flatten_dense_tensors)"
)
#: By the names in ``FRAMEWORKS``, and in their order.
_FRAMEWORKS = {
    "pytorch_lightning": re.compile(r"(\S*/)?pytorch_lightning/strategies/"),
    "lightning.pytorch": re.compile(r"(\S*/)?lightning/pytorch/strategies/|\[pl\]\["),
    "transformers": re.compile(r"(\S*/)?transformers/trainer\.py"),
    "accelerate": re.compile(r"(\S*/)?accelerate/accelerator\.py\(\d+\): backward"),
}
_LABEL = re.compile(
    r"(FSDP::|FullyShardedDataParallel\._?)"
    r"((?P<gather>all_gather)|(?P<unpack>all_gather_copy_out)|(?P<reduce>post_backward_(reduce|hook))|(?P<enter>pre_backward)"
    r"|(?P<leave>post_backward_accumulate)|(?P<forward>forward))( \((?P<unit>.*)\))?(?P<group> \[pg=\d+\])?"
)


def read_library_marks(host: HostEvents, header: TraceHeader) -> LibraryMarks:
    names = (*host.names, *host.collected.texts, *((group.description or "")[:MAX_NAME] for group in header.groups))
    signs = set(map(_signs_in, names))
    found = tuple(sorted({library for library, _ in signs if library}))
    framework = next((name for name in _FRAMEWORKS if any(name == own for _, own in signs)), None)
    marks = LibraryMarks(found, framework=framework, has_averager=any(map(AVERAGER.search, host.collected.texts)))
    if "fsdp" not in found and "fsdp2" not in found:
        return replace(marks, fills_in_hooks="flattening" in found and _slices_in_hooks(host))
    meanings = {number: _meaning(match) for number, name in enumerate(host.names) if (match := _LABEL.fullmatch(name))}

    def spans_of(*kinds: LabelKind) -> Spans:
        return host.named(*(host.names[number] for number, (kind, _) in meanings.items() if kind in kinds))

    forwards = spans_of("forward")
    labels = [
        Label(start_us, end_us, *meanings[name])
        for spans in (spans_of("gather", "unpack", "reduce", "enter", "leave"), forwards.where(forwards.parent < 0))
        for start_us, end_us, name in zip(
            *(c.tolist() for c in (spans.start_us, spans.end_us, spans.name)), strict=True
        )
    ]
    labels.sort(key=lambda one: one.start_us)
    return replace(marks, labels=tuple(labels), shard_dtype=_kept_dtype(host, spans_of("reduce")))


@lru_cache(maxsize=4096)
def _signs_in(name: str) -> tuple[Library | None, str | None]:
    """Return the library and the framework that a name shows."""
    library = cast(Library, match.lastgroup) if (match := _LIBRARY.match(name)) else None
    return library, next((framework for framework, mark in _FRAMEWORKS.items() if mark.match(name)), None)


def _meaning(match: re.Match[str]) -> tuple[LabelKind, str]:
    return next(kind for kind in get_args(LabelKind) if match[kind]), (match["unit"] or "root") + (match["group"] or "")


def _slices_in_hooks(host: HostEvents) -> bool:
    slices = host.named("aten::narrow")
    return bool((host.spans(EventKind.GRADIENT_NODE).around(slices.thread, slices.middle_us) >= 0).any())


def _kept_dtype(host: HostEvents, reductions: Spans) -> str | None:
    """Under mixed precision, the last cast of a reduction turns the gradient into the type of the rank's shard."""
    writes = host.spans(EventKind.WRITE)
    around = reductions.around(writes.thread, writes.middle_us)
    last: dict[int, str] = {}
    for label, inputs in zip(around[around >= 0].tolist(), host.inputs(writes.rows[around >= 0]), strict=True):
        # A division by a number has one too, but without dimensions.
        dtypes = [tensor.dtype for tensors in inputs[:2] for tensor in tensors if tensor.shape]
        if len(set(dtypes)) == 2 and dtypes[0]:
            last[label] = dtypes[0]
    return next((dtype for dtype, _ in Counter(last.values()).most_common(1)), None)
