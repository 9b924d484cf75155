"""The allocator's snapshot at the moment at which a GPU runs out of memory, before the exception frees anything."""

import pickle
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ddp_buckets_plugin.atomic import replacing
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.gaps import Guard, describe_error, tell
from ddp_buckets_plugin.recorder.patching import surround

if TYPE_CHECKING:
    from ddp_buckets_plugin.model.record import FirstBlocks

#: Of the history's entries, each of which takes some kilobytes of a snapshot.
_SAVED_ENTRIES = 10_000
#: A step with DDP can be captured only after eleven on a side stream. This leaves a few to spare.
_LAST_WARM_UP_STEP = 15

#: An error of ours would take the place of the script's own, or fail its first CUDA call.
_GUARD = Guard(lambda error: tell(f"cannot keep a snapshot for when memory runs out: {describe_error(error)}"))


class OutOfMemoryWatch:
    """Noting each block's line slows allocation, so it is done only through the first steps, which are not timed.

    That covers the weights, the optimizer's state, the first blocks of any leak, and a batch that never fits. It also
    covers the capture of CUDA graphs, whose blocks no trace shows.
    """

    def __init__(self, path: Callable[[], Path], on_saved: Callable[[], None]) -> None:
        """``on_saved`` must see to it that ``step_ended`` is called if the step ends after all."""
        self._path, self._on_saved = path, on_saved
        self.saved: Path | None = None
        self._is_installed = self._is_closed = False
        self._notes_lines = False
        #: False after the first steps, and if the script keeps a history itself.
        self._may_note_lines = True
        self._is_in_own_call = self._has_graphs = False
        self._first_blocks: FirstBlocks | None = None
        self._emptied_us: list[int] = []
        # The backward pass has a thread for each GPU.
        self._lock = threading.Lock()

    def notice_scripts_history(self) -> None:
        """Call before the script runs. A history that the script keeps itself is left as the script set it."""
        internals.before_memory_history_changes(self._give_way)
        surround(torch.cuda.CUDAGraph, "capture_begin", before=self._note_capture)
        surround(torch.cuda.graph, "__enter__", after=self._note_emptying)

    def install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            with _GUARD:
                internals.once_cuda_is_initialised(self._attach)

    def awaits_capture(self, steps: int) -> bool:
        with _GUARD:
            if self._notes_lines and not self._has_graphs and steps <= _LAST_WARM_UP_STEP:
                return bool(torch.cuda.current_stream() != torch.cuda.default_stream())
        return False

    def first_blocks(self) -> "FirstBlocks | None":
        """Return None unless the history holds every capture, and all that came before."""
        if self._notes_lines and self._has_graphs:
            with Guard(lambda error: tell(f"the memory of CUDA graphs is not recorded: {describe_error(error)}")):
                from ddp_buckets_plugin.recorder.captures import first_blocks

                self._first_blocks = first_blocks(internals.memory_snapshot(), self._emptied_us)
        return self._first_blocks

    def stop_noting_lines(self) -> None:
        self._may_note_lines = False
        if self._notes_lines:
            self.first_blocks()
            self._note_lines(False)

    def step_ended(self) -> None:
        if self.saved:
            # The error was caught, as by a search for the batch size or for cuDNN's fastest algorithm.
            saved, self.saved = self.saved, None
            with _GUARD:
                saved.unlink(missing_ok=True)

    def close(self) -> None:
        """The window's last record allocates a little. If that fails, its snapshot must not replace the script's."""
        self._is_closed = True

    def _attach(self) -> None:
        with _GUARD:
            internals.on_out_of_memory(self._save)
            if self._may_note_lines:
                self._note_lines(True)

    def _note_lines(self, enabled: bool) -> None:
        self._is_in_own_call, self._notes_lines = True, enabled
        with _GUARD:
            internals.keep_memory_history(enabled)
        self._is_in_own_call = False

    def _note_capture(self, *_: object) -> None:
        self._has_graphs, self._first_blocks = True, None

    def _note_emptying(self, *_: object) -> None:
        """The history shows it only if a segment was free, which at another batch one may be."""
        if self._notes_lines:
            self._emptied_us.append(time.time_ns() // 1000)

    def _give_way(self) -> None:
        if not self._is_in_own_call:
            self._may_note_lines = self._notes_lines = False

    def _save(self, ordinal: int, requested_bytes: int, limit_bytes: int, free_bytes: int) -> None:
        if self._is_closed:
            return
        with self._lock, _GUARD:
            snapshot, path = internals.memory_snapshot(), self._path()
            if self._notes_lines:
                snapshot["device_traces"] = [entries[-_SAVED_ENTRIES:] for entries in snapshot["device_traces"]]
            # The job's environment may lack what `model/crash.py` imports, so this spells its `Failing` out.
            snapshot["ddp_buckets"] = {
                "ordinal": ordinal,
                "requested_bytes": requested_bytes,
                "free_bytes": free_bytes,
                "total_bytes": torch.cuda.get_device_properties(ordinal).total_memory,
                "limit_bytes": limit_bytes,
                "job": _described_job(ordinal),
            }
            with replacing(path) as partial:
                partial.write_bytes(pickle.dumps(snapshot))
            self.saved = path
            self._on_saved()


def _described_job(ordinal: int) -> object:
    with Guard(lambda error: tell(f"the snapshot will not describe the model: {describe_error(error)}")):
        import msgspec

        from ddp_buckets_plugin.recorder.crashed_job import describe_job

        return msgspec.to_builtins(describe_job(ordinal))
    return None
