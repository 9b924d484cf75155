"""What the job's logs say, apart from memory."""

from msgspec import Struct


class Logs(Struct, frozen=True, kw_only=True):
    #: How many were read.
    count: int = 0
    #: In NCCL's words, such as ``P2P``, ``SHM``, ``NET/IB`` and ``NET/Socket``.
    transports: tuple[str, ...] = ()
    #: None without the lines of ``NCCL_DEBUG=INFO``.
    uses_sockets: bool | None = None
    socket_ranks: tuple[int, ...] = ()
    #: How many hosts those lines come from.
    hosts: int = 0
    #: The variables that disable a transport or limit its devices, and ``NET/IB`` where NCCL found no such device.
    obstacles: tuple[str, ...] = ()
