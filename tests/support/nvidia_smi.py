"""Write made-up ``nvidia-smi`` output in each of its forms. Sizes are in MiB, as the tool prints them."""

from dataclasses import dataclass


@dataclass
class Process:
    pid: int
    mib: int | None
    name: str = "python"
    kind: str = "C"


@dataclass
class Card:
    index: int
    #: None for a container's view, which hides them.
    processes: list[Process] | None
    name: str = "Tesla V100-SXM2-16GB"
    total_mib: int = 16384
    #: In use beyond the listed processes.
    unlisted_mib: int = 0

    @property
    def used_mib(self) -> int:
        return self.unlisted_mib + sum(process.mib or 0 for process in self.processes or ())

    @property
    def bus_id(self) -> str:
        return f"00000000:{0x18 + self.index:02X}:00.0"

    @property
    def uuid(self) -> str:
        return f"GPU-00000000-0000-0000-0000-{self.index:012x}"


def stray_context_cards(first_pid: int = 1000, second_pid: int = 1001) -> list[Card]:
    """Two ranks of 3614 MiB, the second with a context of 575 MiB on the GPU of the first."""
    return [Card(0, [Process(first_pid, 3614), Process(second_pid, 575)]), Card(1, [Process(second_pid, 3614)])]


def _rows(cards: list[Card]) -> list[tuple[Card, Process]]:
    return [(card, process) for card in cards for process in card.processes or ()]


def _size(process: Process, space: str = " ") -> str:
    return "N/A" if process.mib is None else f"{process.mib}{space}MiB"


def table(cards: list[Card]) -> str:
    border, cells = f"+{'-' * 89}+", f"+{'-' * 41}+{'-' * 24}+{'-' * 22}+"
    lines = [
        "Fri May 17 16:52:00 2024",
        border,
        f"| {'NVIDIA-SMI 550.54.15':<33}{'Driver Version: 550.54.15':<31}{'CUDA Version: 12.4':<24}|",
        cells,
        f"| {'GPU  Name':<26}Persistence-M | {'Bus-Id':<16}Disp.A | Volatile Uncorr. ECC |",
        f"| {'Fan  Temp   Perf':<26}Pwr:Usage/Cap | {'Memory-Usage':>22} | GPU-Util  Compute M. |",
        f"|{'=' * 41}+{'=' * 24}+{'=' * 22}|",
    ]
    for card in cards:
        usage = f"{card.used_mib}MiB / {card.total_mib:>6}MiB"
        lines += [
            f"| {card.index:>3}  {card.name:<31}On  |   {card.bus_id} Off | {0:>20} |",
            f"| N/A   60C    P0 {'200W /  250W':>23} | {usage:>22} | {'99%':>8}     Default |",
            cells,
        ]
    rows = [
        f"{card.index:>4}   N/A  N/A {process.pid:>9} {process.kind:>6}   {process.name:<44}{_size(process, ''):>9}"
        for card, process in _rows(cards)
    ]
    if not rows and all(card.processes is not None for card in cards):
        rows = [" No running processes found"]
    heading = ["Processes:", f" GPU   GI   CI        PID   Type   {'Process name':<42}GPU Memory"]
    lines += ["", border, *(f"| {row:<88}|" for row in heading), f"|{'=' * 89}|", *(f"| {row:<88}|" for row in rows)]
    return "\n".join([*lines, border, ""])


def query(cards: list[Card]) -> str:
    lines = ["==============NVSMI LOG==============", "", "Timestamp       : Fri May 17 16:52:00 2024"]
    lines += ["Driver Version  : 550.54.15", "", f"Attached GPUs   : {len(cards)}"]
    for card in cards:
        lines += [f"GPU {card.bus_id}", f"    Product Name    : {card.name}", f"    GPU UUID        : {card.uuid}"]
        lines += ["    FB Memory Usage", f"        Total   : {card.total_mib} MiB", "        Reserved : 200 MiB"]
        lines += [f"        Used    : {card.used_mib} MiB", "    BAR1 Memory Usage", "        Total   : 256 MiB"]
        lines += ["        Used    : 5 MiB", "    Processes" + ("" if card.processes else "       : None")]
        for process in card.processes or ():
            lines += ["        GPU instance ID     : N/A", f"        Process ID          : {process.pid}"]
            lines += [f"            Type            : {process.kind}", f"            Name            : {process.name}"]
            lines += [f"            Used GPU Memory : {_size(process)}"]
    return "\n".join([*lines, ""])


def xml(cards: list[Card]) -> str:
    lines = ['<?xml version="1.0" ?>', '<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">', "<nvidia_smi_log>"]
    lines.append(f"<attached_gpus>{len(cards)}</attached_gpus>")
    for card in cards:
        lines += [f'<gpu id="{card.bus_id}">', f"<product_name>{card.name}</product_name>", f"<uuid>{card.uuid}</uuid>"]
        lines += ["<fb_memory_usage>", f"<total>{card.total_mib} MiB</total>", f"<used>{card.used_mib} MiB</used>"]
        lines += ["</fb_memory_usage>", "<processes>"]
        for process in card.processes or ():
            lines += ["<process_info>", f"<pid>{process.pid}</pid>", f"<type>{process.kind}</type>"]
            lines += [f"<process_name>{process.name}</process_name>", f"<used_memory>{_size(process)}</used_memory>"]
            lines.append("</process_info>")
        lines += ["</processes>", "</gpu>"]
    return "\n".join([*lines, "</nvidia_smi_log>", ""])


def apps_csv(cards: list[Card], header: bool = True) -> str:
    rows = [f"{c.uuid}, {c.bus_id}, {p.pid}, {p.name}, {_size(p)}" for c, p in _rows(cards) if p.kind != "G"]
    return "\n".join(["gpu_uuid, gpu_bus_id, pid, process_name, used_gpu_memory [MiB]"] * header + rows + [""])


def bare_csv(cards: list[Card]) -> str:
    """As ``--query-compute-apps=pid,gpu_uuid,used_memory --format=csv,noheader,nounits`` prints it."""
    return "".join(f"{process.pid}, {card.uuid}, {process.mib}\n" for card, process in _rows(cards))


FORMS = {"table": table, "query": query, "xml": xml, "csv": apps_csv, "bare-csv": bare_csv}
