"""What a stretch of a rank's history holds."""

from functools import cache
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from ddp_buckets_plugin.model.history_format import TICKS_PER_DOUBLING, WHOLE_STEP, WORD_BYTES, Value
from ddp_buckets_plugin.model.trace import Numbers, Times


@cache
def _durations_us() -> NDArray[np.float32]:
    return np.exp2(np.arange(1 << 16) / TICKS_PER_DOUBLING).astype(np.float32)


class Series(Struct, frozen=True):
    """Values, with the numbers of their steps."""

    steps: Numbers
    values: Numbers

    def __add__(self, later: "Series") -> "Series":
        return Series(np.concatenate((self.steps, later.steps)), np.concatenate((self.values, later.values)))


class Steps(Struct, frozen=True):
    """Steps as they are stored, which takes a sixth of the memory of their parts."""

    numbers: Numbers
    words: NDArray[np.uint64]

    def __add__(self, later: "Steps") -> "Steps":
        return Steps(np.concatenate((self.numbers, later.numbers)), np.concatenate((self.words, later.words)))

    def __getitem__(self, chosen: Any) -> "Steps":
        return Steps(self.numbers[chosen], self.words[chosen])

    @property
    def traits(self) -> NDArray[np.uint8]:
        return self.words.astype(np.uint8)

    @property
    def duration_us(self) -> NDArray[Any]:
        return _durations_us().take((self.words >> 8).astype(np.uint16))

    @property
    def ends(self) -> NDArray[np.uint8]:
        """A row for each part but the last: where it ends, in 255ths of its step."""
        return self.words.view(np.uint8).reshape(-1, WORD_BYTES)[:, 3:].T

    @property
    def parts_us(self) -> Times:
        """A row for each step, and a column for each ``Part``."""
        shares = np.diff(self.ends.T.astype(np.float64), prepend=0, append=WHOLE_STEP) / WHOLE_STEP
        return np.asarray(shares.clip(0.0) * self.duration_us[:, None])


class Process(Struct, frozen=True, kw_only=True):
    """A rank's description."""

    #: None outside a process group.
    rank: Annotated[int, Meta(ge=0)] | None = None
    world_size: int
    pid: int
    started_s: float
    #: The same on all ranks of a job.
    job: int
    on_gpu: bool = False
    #: The lowest rank of its DDP wrapper's process group. None without a wrapper.
    replica_group: int | None = None
    broadcasts_buffers: bool = False
    #: Whether only some of its steps send tensors of its weights' sizes, as those of local SGD do.
    averages_weights: bool = False
    #: The first step that, after a pause, gave a collective a Python object of its weights' size.
    pickles_weights_in: int | None = None
    #: By the subject of their fingerprints.
    buffers: dict[str, str] = {}


class HistoryWords(Struct, frozen=True):
    #: Fields of ``Process``.
    described: dict[str, Any]
    steps: Steps
    series: dict[Value, Series]
