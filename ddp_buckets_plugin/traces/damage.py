"""What went wrong while one trace was read, and the words for it."""

from dataclasses import dataclass

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.units import counted


class OverLimitError(InputError):
    """The trace is past a stated limit. The message continues the sentence "<file> was not read: ..."."""


@dataclass
class Damage:
    #: Events, or runs of top-level keys, that were not valid JSON but could be mended.
    repairs: int = 0
    #: Events and top-level keys that could not be.
    losses: int = 0
    #: Stretches that were overwritten or never written.
    holes: int = 0
    untimed_kernels: int = 0
    #: The JSON stops before its closing bracket.
    truncated: bool = False
    #: The gzip stream is invalid or fails its checksum, so any byte that came out of it may be wrong.
    corrupt: bool = False

    @property
    def complete(self) -> bool:
        return not (self.truncated or self.corrupt or self.holes)

    def problems(self, file: str) -> list[Problem]:
        found = []
        if self.corrupt:
            message = f"{file} is damaged gzip data, so its timings are not judged. Copy it again."
            found.append(ProblemKind.CORRUPT.at(file, message))
        elif self.holes:
            message = (
                f"{file} has zeros or noise where events should be, in {counted(self.holes, 'place')}, so its timings "
                "are not judged. Copy it again."
            )
            found.append(ProblemKind.CORRUPT.at(file, message))
        elif self.truncated:
            message = (
                f"{file} stops before its end: it is still being written, or the job or a copy was interrupted. "
                "What it holds is shown, but its timings are not judged."
            )
            found.append(ProblemKind.TRUNCATED.at(file, message))
        if self.repairs:
            message = f"{file} is not valid JSON in {counted(self.repairs, 'place')}, which was mended while reading."
            found.append(ProblemKind.REPAIRED.at(file, message))
        if self.losses:
            message = f"{file} is damaged beyond repair in {counted(self.losses, 'place')}. The rest of it is shown."
            found.append(ProblemKind.LOST_EVENTS.at(file, message))
        if self.untimed_kernels:
            message = (
                f"{file} has {counted(self.untimed_kernels, 'kernel')} with no timestamp, left out of all timings. "
                "Some CUPTI releases write these; profile again with another CUDA version."
            )
            found.append(ProblemKind.ZERO_TIMESTAMPS.at(file, message))
        return found
