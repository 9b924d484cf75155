"""All that a process of a launched job loads until it imports torch, which most of them never do."""

import functools
import os
from types import ModuleType

from ddp_buckets_plugin.recorder.patching import after_import


@functools.cache
def arm() -> None:
    after_import("torch", _follow)


def _follow(_torch: ModuleType) -> None:
    from ddp_buckets_plugin.launch.notes import Note
    from ddp_buckets_plugin.launch.options import NOTES_VARIABLE, OPTIONS_VARIABLE
    from ddp_buckets_plugin.recorder.gaps import tell

    if OPTIONS_VARIABLE not in os.environ:
        return
    try:
        from ddp_buckets_plugin.recorder.following import process_follower

        process_follower()
    except Exception as error:  # It would fail the script's import of torch.
        note = Note(obstacle=failure_to_load(error))
        if not note.write(os.environ.get(NOTES_VARIABLE)):
            tell(note.why_no_trace())


def failure_to_load(error: Exception) -> str:
    advice = " Install `ddp-buckets-plugin` in the job's environment." if isinstance(error, ImportError) else ""
    return f"the recorder failed to start, and the job goes on without it: {type(error).__name__}: {error}.{advice}"
