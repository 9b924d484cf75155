"""TensorBoard's entry point. An error on importing this module would stop all of TensorBoard, so it does little."""

from __future__ import annotations

import argparse

from tensorboard.plugins import base_plugin

#: The command line's flags of the same names, under the prefix that keeps them apart from other plugins' flags.
FLAGS = (
    ("jobs", int, "Processes that read traces (default: one for each core, at most 8)."),
    ("max_trace_gib", float, "The most JSON in one trace, in GiB (default: 32)."),
    ("max_event_mib", float, "The largest event, in MiB (default: 64)."),
    ("max_nesting", int, "The deepest nesting of JSON (default: 64)."),
    (
        "max_side_file_mib",
        float,
        "The largest file that is no trace, in MiB (default: 16; more for snapshots and logs).",
    ),
)


class DdpBucketsLoader(base_plugin.TBLoader):  # type: ignore[misc]
    def define_flags(self, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("DDP Buckets")
        for name, kind, description in FLAGS:
            group.add_argument(f"--ddp_buckets_{name}", type=kind, metavar="N", help=description)

    def fix_flags(self, flags: argparse.Namespace) -> None:
        for name, _, _ in FLAGS:
            value = getattr(flags, f"ddp_buckets_{name}", None)
            if value is not None and not 0 < value <= 1e9:
                raise base_plugin.FlagsError(f"--ddp_buckets_{name} must be a number above 0, not {value}")

    def load(self, context: base_plugin.TBContext) -> base_plugin.TBPlugin:
        from ddp_buckets_plugin.server.plugin import DdpBucketsPlugin

        return DdpBucketsPlugin(context)
