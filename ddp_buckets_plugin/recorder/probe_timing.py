"""Time collectives so that only the link is measured.

Each buffer is allocated once, and written unless that is the experiment. A barrier comes before each call, so nobody
waits for a peer inside it. The first call of each size stays apart. A call lasts until its slowest rank is done, which
for a message is the receiver.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import torch
import torch.distributed as dist
from msgspec import Struct

from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.sidefiles.probe_results import ProbeTiming

_SMALLEST_BYTES = 1024
_GROWTH = 4
_LARGEST_BYTES = {"cuda": 256 * MIB, "cpu": 64 * MIB}
#: Left to itself the probe stops at the size that takes this long, provided that the size outruns socket buffers.
_LONG_CALL_US = 250_000
_BEYOND_BUFFERS_BYTES = 16 * MIB
_VERY_LONG_CALL_US = 2_000_000
_ELEMENT_BYTES = 4

Contents = Literal["random", "zeros", "untouched"]


class Experiment(Struct, frozen=True):
    operation: Literal["all_reduce", "send_recv"]
    contents: Contents


class Stopwatch:
    """Every rank must make the same calls on it."""

    def __init__(self, device: torch.device, largest_bytes: int | None) -> None:
        self._device = device
        self._may_stop_early = largest_bytes is None
        self._sizes = message_sizes(largest_bytes or _LARGEST_BYTES[device.type])
        self._buffers: dict[Contents, torch.Tensor] = {}
        self._inbox = torch.zeros(self._sizes[-1] // _ELEMENT_BYTES, dtype=torch.float32, device=device)
        self._first_us: dict[tuple[Experiment, int], float] = {}
        self._times_us: dict[tuple[Experiment, int], list[float]] = defaultdict(list)

    def warm_up(self, experiments: Sequence[Experiment]) -> None:
        """Make the first call of each size. The first time, also drop the sizes that are too much for the link."""
        for position, size_bytes in enumerate(self._sizes):
            times_us = self._slowest([self._time_us(experiment, size_bytes) for experiment in experiments])
            self._first_us |= {(one, size_bytes): us for one, us in zip(experiments, times_us, strict=True)}
            limit_us = _LONG_CALL_US if size_bytes >= _BEYOND_BUFFERS_BYTES else _VERY_LONG_CALL_US
            # The first calls also set up connections, which can take seconds.
            if self._may_stop_early and size_bytes >= MIB and max(times_us) > limit_us:
                self._sizes = self._sizes[: position + 1]
                break
        self._may_stop_early = False

    def time_round(self, experiments: Sequence[Experiment], keep: bool) -> None:
        for size_bytes in self._sizes:
            for experiment in experiments:
                time_us = self._time_us(experiment, size_bytes)
                if keep:
                    self._times_us[experiment, size_bytes].append(time_us)

    def timings(self) -> tuple[ProbeTiming, ...]:
        timings = []
        for (experiment, size_bytes), own_us in self._times_us.items():
            times_us = self._slowest(own_us)
            timings.append(
                ProbeTiming(
                    operation=experiment.operation,
                    contents=experiment.contents,
                    size_bytes=size_bytes,
                    time_us=statistics.median(times_us),
                    fastest_us=min(times_us),
                    slowest_us=max(times_us),
                    first_us=self._first_us[experiment, size_bytes],
                )
            )
        return tuple(sorted(timings, key=lambda timing: (timing.operation, timing.contents, timing.size_bytes)))

    def _time_us(self, experiment: Experiment, size_bytes: int) -> float:
        elements = size_bytes // _ELEMENT_BYTES
        message = self._buffer(experiment.contents)[:elements]
        inbox = self._inbox[:elements]
        # The last rank is the one most likely to be on another host than the first.
        rank, receiver = dist.get_rank(), dist.get_world_size() - 1
        if experiment.operation == "all_reduce":
            inbox.copy_(message)
        self._finish()
        self._barrier()
        self._finish()
        start_ns = time.perf_counter_ns()
        if experiment.operation == "all_reduce":
            dist.all_reduce(inbox)
        elif rank == 0:
            dist.send(message, receiver)
        elif rank == receiver:
            dist.recv(inbox, 0)
        self._finish()
        time_us = (time.perf_counter_ns() - start_ns) / 1e3
        # A rank that is done must not prepare the next call while another, on the same cores, is still timing this one.
        self._barrier()
        return time_us

    def _buffer(self, contents: Contents) -> torch.Tensor:
        if contents not in self._buffers:
            make = {"random": torch.rand_like, "zeros": torch.zeros_like, "untouched": torch.empty_like}[contents]
            self._buffers[contents] = make(self._inbox)
        return self._buffers[contents]

    def _barrier(self) -> None:
        dist.barrier(device_ids=[self._device.index] if self._device.type == "cuda" else None)

    def _finish(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _slowest(self, times_us: list[float]) -> list[float]:
        everyone = torch.tensor(times_us, dtype=torch.float64, device=self._device)
        dist.all_reduce(everyone, dist.ReduceOp.MAX)
        return [round(time_us, 3) for time_us in everyone.tolist()]


def message_sizes(largest_bytes: int) -> list[int]:
    """Return rising sizes of whole elements, which end at ``largest_bytes``."""
    sizes = [largest_bytes - largest_bytes % _ELEMENT_BYTES]
    size_bytes = _SMALLEST_BYTES
    while size_bytes < sizes[-1]:
        sizes.insert(-1, size_bytes)
        size_bytes *= _GROWTH
    return sizes
