"""All that a process of a launched job loads until it imports torch, which most of them never do."""

import functools
import os
from types import ModuleType

from ddp_buckets_plugin.recorder.patching import after_import


@functools.cache
def arm() -> None:
    after_import("torch", _follow)


def _follow(_torch: ModuleType) -> None:
    from ddp_buckets_plugin.recorder.gaps import Guard, describe_error, tell
    from ddp_buckets_plugin.recorder.launch.options import OPTIONS_VARIABLE

    # An error here would fail the script's import of torch.
    with Guard(lambda error: tell(f"cannot follow this process, which goes on as it is: {describe_error(error)}")):
        if OPTIONS_VARIABLE in os.environ:
            from ddp_buckets_plugin.recorder.following import process_follower

            process_follower()
