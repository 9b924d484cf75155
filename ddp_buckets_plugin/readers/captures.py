"""Read a saved listing of a host's GPUs, by whichever tool it was printed."""

from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.side_files import Capture
from ddp_buckets_plugin.readers import nvidia_smi
from ddp_buckets_plugin.readers.amd import read_amd
from ddp_buckets_plugin.readers.gpustat import read_gpustat
from ddp_buckets_plugin.readers.sniff import host_in_name
from ddp_buckets_plugin.readers.text import decode_text

#: By how a file's name begins.
_HOW_TO_SAVE = {
    "gpustat": "gpustat -cp > gpustat.txt",
    "rocm": "rocm-smi --showmeminfo vram --showpids --showpidgpus > rocm-smi.txt",
    "amd": "amd-smi process > amd-smi.txt",
}


def read_capture(data: bytes, file: str) -> Capture:
    """The content tells the tool. Raises InputError if it has no usable sample."""
    text = decode_text(data)
    if "NVIDIA-SMI" not in text and (capture := read_gpustat(text, file) or read_amd(text, file)):
        return replace(capture, host=host_in_name(file) or capture.host, span_s=nvidia_smi.time_span_s(text))
    name = file.rpartition("/")[2].lower()
    command = next((command for tool, command in _HOW_TO_SAVE.items() if name.startswith(tool)), None)
    try:
        return nvidia_smi.read_capture(data, file)
    except InputError:
        if command is None:
            raise
        cause = "it gives no GPU's memory in bytes, or was cut short" if text.strip() else "the file is empty"
        raise InputError(f"{file}: {cause}. Run `{command}` on the training host while the job runs.") from None
