"""Whether a batch runs: its blocks put through the allocator, with margins for what a trace cannot show."""

import math
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.limits import FULL_SHARE
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.whatif.memory.allocator import AllocatorOptions
from ddp_buckets_plugin.whatif.memory.graphs import GraphedStart
from ddp_buckets_plugin.whatif.memory.playback import Playback, Reservation, Scaling

#: What a promise leaves of the room for what a trace cannot show, such as the code of a larger batch's kernels.
_SPARE_SHARE, _LEAST_SPARE_BYTES = 0.005, 64 * MIB
#: Whether a request finds a free piece can turn on a few megabytes. So a batch near the limit must also run at these
#: multiples of its size: in whole samples, or exactly where other settings make the blocks' order only a model.
_MARGINS = (1.025, 1.0125, 0.9875)
#: Samples that differ in size leave free pieces that the next step cannot use, unless segments expand. In replays of
#: twelve models with random lengths, this share of the batch that fits at the greatest length always ran.
_VARIED_SHARE = 0.85
_KEPT_ANSWERS = 512
#: How many of a step's blocks go through the allocator: of the run's own, and where their order is only a model.
_MOST_BLOCKS = (4000, 2000)


class Trial(Struct, frozen=True):
    """A rank's blocks on its GPU."""

    playback: Playback | GraphedStart
    length: float
    batch_size: int
    room_bytes: float
    options: AllocatorOptions
    is_modelled: bool
    samples_differ: bool

    def peak_bytes(self, batch_size: float) -> int:
        return self.playback.peak(Scaling(batch_size / self.batch_size, self.length)).size_bytes

    def with_room_for(self, neighbour: float, batch_size: int) -> "Trial":
        """A larger batch that is tried only for where its blocks come to lie gets the room for its further tensors.

        It gets none where it stands for an error in the sizes: if those are not traced, or segments expand.
        """
        is_traced = isinstance(self.playback, Playback) and not self.is_modelled
        if neighbour <= batch_size or self.options.expandable_segments or not is_traced:
            return self
        return replace(self, room_bytes=self.room_bytes + self.peak_bytes(neighbour) - self.peak_bytes(batch_size))

    def reserve(self, batch_size: float) -> Reservation | None:
        scaling, playback = Scaling(batch_size / self.batch_size, self.length), self.playback
        if isinstance(playback, GraphedStart):
            return playback.reserve(scaling, self.room_bytes, self.options)
        return playback.reserve(scaling, self.room_bytes, self.options, _MOST_BLOCKS[self.is_modelled])


class Trials:
    """The searches for a batch and for a table's rows repeat many replays, so those are kept."""

    def __init__(self) -> None:
        self._reserve = lru_cache(_KEPT_ANSWERS)(Trial.reserve)

    def likeliest(self, trial: Trial, batch_size: int) -> Reservation | None:
        """Return None unless the job also runs without the spare room. Only a retry makes the two replays differ."""
        spare_bytes = max(_SPARE_SHARE * trial.room_bytes, _LEAST_SPARE_BYTES)
        tight = self._reserve(replace(trial, room_bytes=trial.room_bytes - spare_bytes), batch_size)
        return self._reserve(trial, batch_size) if tight and tight.has_retried else tight

    def runs(self, trial: Trial, batch_size: int, may_retry: bool = True) -> bool:
        likeliest = self.likeliest(trial, batch_size)
        if likeliest is None or (likeliest.keeps_retrying and not may_retry):
            return False
        if trial.samples_differ and not trial.options.expandable_segments:
            return all(self._reserve(trial, batch_size / _VARIED_SHARE * margin) for margin in _MARGINS)
        if not likeliest.has_retried and likeliest.size_bytes < FULL_SHARE * trial.room_bytes:
            return True
        rivals = [replace(trial, playback=playback) for playback in trial.playback.rivals]
        sizes = [batch_size * margin for margin in _MARGINS]
        if not trial.is_modelled:
            # A batch that has to give its cache back, and runs although the one below fails, runs by luck.
            least = 1 if likeliest.has_retried else round(min(sizes))
            sizes = [max(math.floor(size), least) for size in sizes]
        if trial.options.expandable_segments:
            # No small block can pin a large segment, so only what takes more can fail.
            rivals, sizes = rivals[-1:], sizes[:1]
        if trial.is_modelled and len(sizes) > 1:
            # One order of modelled blocks is as likely as another, so each replay can vary two things.
            tries = list(zip(rivals, [*sizes, batch_size], strict=True))
        else:
            tries = [(trial.with_room_for(size, batch_size), size) for size in sizes if size != batch_size]
            tries += [(each, batch_size) for each in rivals]
        return all(self._reserve(*each) for each in tries)
