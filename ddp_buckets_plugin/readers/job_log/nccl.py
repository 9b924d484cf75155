"""What ``NCCL_DEBUG=INFO`` says of each process's rank and GPU, and of the transport."""

import re

from ddp_buckets_plugin.model.crash import NcclLog, NcclProcess
from ddp_buckets_plugin.readers.job_log.lines import line_start, split_prefixes
from ddp_buckets_plugin.readers.text import without_escapes

#: With ``NCCL_DEBUG_SUBSYS=ALL`` nearly every line is NCCL's, so these are of the few lines that matter.
PHRASES = (
    b"- Init COMPLETE",
    b"- Init START",
    b"Using network ",
    b"IB : No device",
    b"_DISABLE set by",
    b"NCCL_IB_HCA set",
    b"SOCKET_IFNAME set",
)
#: Each process has a line for each channel of each communicator.
CHANNEL_PHRASES = (b"INFO Channel ", b"INFO Ring 0")
_CONTEXT_BYTES = 32
#: Its groups are the text before `NCCL INFO`, which ends with the host and the process, and the transport.
_CHANNEL_LINE = re.compile(
    rb"NCCL INFO (?<=(.{%d}).{10})(?:Channel|Ring) [^v\n]{1,90}via ([^\n]{3,10})" % _CONTEXT_BYTES, re.DOTALL
)
_LONGEST_LINE = 1024
#: More processes than any job has. It bounds the memory that a log can take.
_MOST_PROCESSES = 1 << 17
_MOST_NAMES = 16
_WHOSE = re.compile(r"(?<![\w.-])([A-Za-z0-9][\w.-]{0,63}):(\d{1,10}):\d{1,10} \[\d{1,4}\] NCCL INFO ")
_INIT = re.compile(r"comm 0x\w+ rank (\d{1,7}) nranks (\d{1,7}) cudaDev (\d{1,4})(?: nvmlDev (\d{1,4}))?")
_NETWORK = re.compile(r"Using network ([A-Za-z][\w-]{0,15}(?: Libfabric)?)(?![\w-])")
_CHANNEL = re.compile(
    r"(?:Channel|Ring) [\d/]+ ?: .{1,80}? via (P2P|SHM|NET/[A-Za-z][\w-]{0,15}(?: Libfabric)?(?=/)|direct sh)"
)
_DISABLED = re.compile(r"(NCCL_(?:IB|P2P|SHM)_DISABLE) set by environment to [1-9]")
_NARROWED = re.compile(r"(NCCL_IB_HCA|NCCL_SOCKET_IFNAME) set ")
NO_INFINIBAND = "NET/IB : No device"


class NcclLines:
    def __init__(self) -> None:
        self._processes: dict[tuple[str, int], NcclProcess] = {}
        self._on_sockets: set[tuple[str, int]] = set()
        self._hosts: set[str] = set()
        self._transports: set[str] = set()
        self._networks: set[str] = set()
        self._obstacles: set[str] = set()
        self._channels: set[tuple[bytes, bytes]] = set()

    def add(self, text: bytes, at: int) -> bool:
        """Read the line that has a phrase at ``at``, and return whether it told of another process or host."""
        known = len(self._processes), len(self._hosts)
        self._read(text, at)
        return known != (len(self._processes), len(self._hosts))

    def add_channels(self, text: bytes, start: int, end: int) -> None:
        """Read one line for each process and transport."""
        padded = b" " * _CONTEXT_BYTES + text[start:end]
        for before, transport in set(_CHANNEL_LINE.findall(padded)):
            key = before.rpartition(b"\n")[2].rpartition(b" [")[0].rpartition(b" ")[2], transport
            if key not in self._channels and len(self._channels) < _MOST_PROCESSES:
                self._channels.add(key)
                self._read_channel(padded, before, transport)

    def _read_channel(self, text: bytes, before: bytes, transport: bytes) -> None:
        at = -1
        while (at := text.find(before + b"NCCL INFO ", at + 1)) >= 0:
            if (found := _CHANNEL_LINE.match(text, at + len(before))) and found[2] == transport:
                return self._read(text, found.start(2))
        return None

    def _read(self, text: bytes, at: int) -> None:
        """Another process may have written into the line before or after."""
        start, end = line_start(text, at), text.find(b"\n", at, at + _LONGEST_LINE)
        before = without_escapes(text[start:at].decode(errors="replace"))
        line = before + without_escapes(text[at : at + _LONGEST_LINE if end < 0 else end].decode(errors="replace"))
        whose = [found for found in _WHOSE.finditer(line) if found.start() < len(before)]
        if not whose or max(map(len, (self._processes, self._on_sockets, self._hosts))) >= _MOST_PROCESSES:
            return
        process, said = (whose[-1][1], int(whose[-1][2])), line[whose[-1].end() :].partition(" NCCL INFO ")[0]
        self._hosts.add(process[0])
        if init := _INIT.search(said):
            self._add_process(process, init, split_prefixes(line)[0].task)
        elif network := _NETWORK.match(said):
            _add_name(self._networks, network[1])
        elif channel := _CHANNEL.match(said):
            _add_name(self._transports, "SHM" if channel[1].startswith("direct") else channel[1])
            if channel[1] == "NET/Socket":
                self._on_sockets.add(process)
        elif variable := _DISABLED.match(said) or _NARROWED.match(said):
            self._obstacles.add(variable[1])
        elif said.startswith(NO_INFINIBAND):
            self._obstacles.add("NET/IB")

    def _add_process(self, process: tuple[str, int], init: re.Match[str], task: int | None) -> None:
        known, world_size = self._processes.get(process), int(init[2])
        if known is None or known.world_size < world_size:
            self._processes[process] = NcclProcess(
                host=process[0],
                pid=process[1],
                rank=int(init[1]),
                world_size=world_size,
                ordinal=int(init[3]),
                gpu=int(init[4]) if init[4] else None,
                task=task,
            )

    def result(self, file: str) -> NcclLog | None:
        if not self._hosts:
            return None
        return NcclLog(
            file=file,
            processes=tuple(self._processes.values()),
            transports=tuple(sorted(self._transports)),
            networks=tuple(sorted(self._networks)),
            hosts=tuple(sorted(self._hosts)),
            on_sockets=tuple(sorted(self._on_sockets)),
            obstacles=tuple(sorted(self._obstacles)),
        )


def _add_name(names: set[str], name: str) -> None:
    if len(names) < _MOST_NAMES:
        names.add(name)
