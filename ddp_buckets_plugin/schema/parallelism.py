"""How the job is split over its ranks."""

from typing import Literal

from msgspec import Struct

Axis = Literal["data", "tensor", "pipeline"]


class AxisTraffic(Struct, frozen=True, kw_only=True):
    """The calls along one axis, in the mean step of the mean rank."""

    axis: Axis
    calls: float
    sent_bytes: int | None
    #: What no compute hides. None without timed steady steps.
    transfer_us: float | None
    waiting_us: float | None


class Parallelism(Struct, frozen=True, kw_only=True):
    #: The size of each axis, 1 where it is not used. Sharding counts as ``data``.
    data: int | None = None
    tensor: int | None = None
    pipeline: int | None = None
    #: Why a size is not known.
    unknown: str | None = None
    #: The rest is given only for a job that splits its model.
    summary: str | None = None
    traffic: tuple[AxisTraffic, ...] = ()
    #: The ranks of the first replicas, by replica, stage and place in the tensor group. Empty unless all are known.
    replicas: tuple[tuple[tuple[int, ...], ...], ...] = ()
