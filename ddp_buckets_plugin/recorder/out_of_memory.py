"""The allocator's snapshot at the moment at which a GPU runs out of memory, before the exception frees anything."""

import pickle
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from ddp_buckets_plugin.atomic import replacing
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.gaps import Guard, describe_error, tell

#: An error of ours would take the place of the script's own, or fail its first CUDA call.
_GUARD = Guard(lambda error: tell(f"cannot keep a snapshot for when memory runs out: {describe_error(error)}"))


class OutOfMemoryWatch:
    """Noting each block's line slows allocation, so it is done only through the first steps, which are not timed.

    That covers the weights, the optimizer's state, the first blocks of any leak, and a batch that never fits.
    """

    def __init__(self, path: Callable[[], Path], on_saved: Callable[[], None]) -> None:
        """``on_saved`` must see to it that ``step_ended`` is called if the step ends after all."""
        self._path, self._on_saved = path, on_saved
        self.saved: Path | None = None
        self._is_installed = self._is_closed = False
        self._notes_lines = False
        #: False after the first steps, and if the script keeps a history itself.
        self._may_note_lines = True
        self._is_in_own_call = False
        # The backward pass has a thread for each GPU.
        self._lock = threading.Lock()

    def notice_scripts_history(self) -> None:
        """Call before the script runs. A history that the script keeps itself is left as the script set it."""
        internals.before_memory_history_changes(self._give_way)

    def install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            with _GUARD:
                internals.once_cuda_is_initialised(self._attach)

    def stop_noting_lines(self) -> None:
        self._may_note_lines = False
        if self._notes_lines:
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

    def _give_way(self) -> None:
        if not self._is_in_own_call:
            self._may_note_lines = self._notes_lines = False

    def _save(self, ordinal: int, requested_bytes: int, limit_bytes: int, free_bytes: int) -> None:
        if self._is_closed:
            return
        with self._lock, _GUARD:
            snapshot, path = internals.memory_snapshot(), self._path()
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
