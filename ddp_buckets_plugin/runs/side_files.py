"""Reading the files that lie beside a run's traces."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.capture import Capture
from ddp_buckets_plugin.model.limits import Limits
from ddp_buckets_plugin.model.link import LinkTest
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.units import format_bytes
from ddp_buckets_plugin.runs.digest import unreadable
from ddp_buckets_plugin.runs.files import StoredFile
from ddp_buckets_plugin.runs.storage import read_start

T = TypeVar("T")


class SideFiles:
    """Reads them and collects their problems. Most runs have none, so the parsers load on demand."""

    def __init__(self, limits: Limits) -> None:
        self._max_bytes = limits.side_file_bytes
        self.problems: list[Problem] = []
        #: Whether a file failed for a reason that may pass.
        self.passing_failure = False

    def captures(self, files: Sequence[StoredFile]) -> tuple[Capture, ...]:
        if not files:
            return ()
        from ddp_buckets_plugin.sidefiles.nvidia_smi import read_capture

        return tuple(self._read(files, read_capture))

    def link_tests(self, files: Sequence[StoredFile]) -> tuple[LinkTest, ...]:
        if not files:
            return ()
        from ddp_buckets_plugin.sidefiles.link_tests import read_link_tests

        return tuple(test for tests in self._read(files, read_link_tests) for test in tests)

    def _read(self, files: Sequence[StoredFile], parse: Callable[[bytes, str], T]) -> list[T]:
        results = []
        for file in files:
            data = self._contents(file)
            try:
                results += [] if data is None else [parse(data, file.name)]
            except InputError as error:
                self.problems.append(unreadable(file, error))
        return results

    def _contents(self, file: StoredFile) -> bytes | None:
        if file.size_bytes > self._max_bytes:
            message = (
                f"{file.name} has {format_bytes(file.size_bytes)}, and the limit for a file that is no trace is "
                f"{format_bytes(self._max_bytes)}. Raise it with `--max-side-file-mib`."
            )
            self.problems.append(Problem("over-limit", file.name, message))
            return None
        try:
            return read_start(file, file.size_bytes)
        except (OSError, InputError) as error:
            self.problems.append(unreadable(file, error))
            self.passing_failure = True
            return None
