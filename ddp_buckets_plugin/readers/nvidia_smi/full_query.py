"""The full report of ``nvidia-smi -q``, as indented text or, with ``-x``, as XML."""

import re
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.side_files import CapturedGpu, CapturedProcess, Sample
from ddp_buckets_plugin.readers.nvidia_smi.fields import (
    BUS_ID,
    parse_bus_id,
    parse_size,
    parse_text,
    parse_whole_number,
    whole_samples,
)

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_LOG_START = re.compile(r"=NVSMI LOG=|^[ \t]*Timestamp[ \t]+:(?=.*\n\s*(?:Driver|KMD) Version)", re.MULTILINE)
_GPU_START = re.compile(rf"GPU {BUS_ID.pattern}", re.IGNORECASE)
_XML_START = re.compile(r"(?=<nvidia_smi_log[\s>])")
_XML_END = "</nvidia_smi_log>"
#: The tool writes process names into its XML without escaping them.
_BARE_AMPERSAND = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|#[0-9]+|#x[0-9a-fA-F]+);)")

#: A line of the text form. A heading has no value.
_Entry = tuple[str, str | None]


def read_text_query(text: str) -> list[Sample]:
    logs = [log for log in _LOG_START.split(text) if "Attached GPUs" in log]
    if not logs and "NVSMI LOG" in text:
        return whole_samples([None], "`-q` report")
    return whole_samples([_read_log(log) for log in logs], "`-q` report")


def read_xml_query(text: str) -> list[Sample]:
    documents = _XML_START.split(text)[1:]
    if documents and "<!ENTITY" in text:
        raise InputError("the XML declares entities, which `nvidia-smi` never does.")
    return whole_samples([_read_document(document) for document in documents], "XML")


def _numbered(gpus: list[CapturedGpu], attached: str | None) -> Sample:
    """A GPU's number is its position, unless ``-i`` picked only some. Its "minor number" is something else."""
    if attached is not None and attached.strip() != str(len(gpus)):
        return tuple(gpus)
    return tuple(replace(gpu, index=index) for index, gpu in enumerate(gpus))


def _read_log(log: str) -> Sample | None:
    blocks: list[list[_Entry]] = [[]]
    for line in log.split("\n"):
        key, separator, value = " ".join(line.split()).partition(" :")
        if _GPU_START.fullmatch(key):
            blocks.append([])
        if key:
            blocks[-1].append((key, value.strip() if separator else None))
    head, *gpu_blocks = blocks
    if not gpu_blocks or not all(map(_is_whole, gpu_blocks)):
        return None
    gpus = _numbered([_read_block(block) for block in gpu_blocks], dict(head).get("Attached GPUs"))
    # With GPUs left out, only what follows the last process tells ``-i`` from a cut.
    ends_in_list = gpu_blocks[-1][-1][0] == "Used GPU Memory" and not log.endswith("\n\n")
    return None if gpus[0].index is None and ends_in_list else gpus


def _is_whole(block: list[_Entry]) -> bool:
    """The text has no end mark. A full report lists the processes last; one narrowed by ``-d`` has no name."""
    keys = [key for key, _ in block]
    sizes = [value or "" for key, value in block if key == "Used GPU Memory"]
    if keys.count("Process ID") != len(sizes) or any(not size or size.isdigit() for size in sizes):
        return False
    if ("Processes", None) in block:
        return bool(sizes) and not keys[-1].lower().endswith("instance id")
    return "Processes" in keys or ("Product Name" not in keys and "Used" in keys)


def _read_block(block: list[_Entry]) -> CapturedGpu:
    values = dict(reversed(block))
    # MIG devices come first and have sections of the same name, so the GPU's own is the last.
    headings = [at for at, (key, _) in enumerate(block) if key == "FB Memory Usage"]
    memory = dict(reversed(block[headings[-1] : headings[-1] + 5])) if headings else {}
    return CapturedGpu(
        uuid=parse_text(values.get("GPU UUID")),
        bus_id=parse_bus_id(block[0][0]),
        name=parse_text(values.get("Product Name")),
        total_bytes=parse_size(memory.get("Total")),
        used_bytes=parse_size(memory.get("Used")),
        processes=_read_block_processes(block) if values.get("Processes", "N/A") in (None, "None") else None,
    )


def _read_block_processes(block: list[_Entry]) -> tuple[CapturedProcess, ...]:
    entries = (dict(reversed(block[at : at + 4])) for at, (key, _) in enumerate(block) if key == "Process ID")
    return tuple(
        _process(entry["Process ID"], entry.get("Type"), entry.get("Name"), entry.get("Used GPU Memory"))
        for entry in entries
    )


def _process(pid: str | None, kind: str | None, name: str | None, size: str | None) -> CapturedProcess:
    return CapturedProcess(
        pid=parse_whole_number(pid, "process id"),
        name=parse_text(name),
        size_bytes=parse_size(size),
        graphics_only=parse_text(kind) == "G",
    )


def _read_document(document: str) -> Sample | None:
    from xml.etree import ElementTree

    body, end, _ = document.partition(_XML_END)
    if not end:
        return None
    try:
        # The parser gets the root element alone. With no document type there is no entity to expand or fetch.
        root = ElementTree.fromstring(_BARE_AMPERSAND.sub("&amp;", body + end))
    except ElementTree.ParseError as error:
        raise InputError(f"the XML is malformed: {error}, counted from `<nvidia_smi_log>`.") from None
    return _numbered([_read_element(gpu) for gpu in root.findall("gpu")], root.findtext("attached_gpus"))


def _read_element(gpu: "Element") -> CapturedGpu:
    listing = gpu.find("processes")
    processes = tuple(
        _process(*(entry.findtext(tag) for tag in ("pid", "type", "process_name", "used_memory")))
        for entry in gpu.findall("processes/process_info")
    )
    return CapturedGpu(
        uuid=parse_text(gpu.findtext("uuid")),
        bus_id=parse_bus_id(gpu.get("id")),
        name=parse_text(gpu.findtext("product_name")),
        total_bytes=parse_size(gpu.findtext("fb_memory_usage/total")),
        used_bytes=parse_size(gpu.findtext("fb_memory_usage/used")),
        processes=None if listing is None or (listing.text or "").strip() else processes,
    )
