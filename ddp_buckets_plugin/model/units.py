"""Units, and the one way that each is written in a sentence."""

MIB = 1 << 20
GIB = 1 << 30


def format_bytes(size_bytes: float) -> str:
    """Write a size in MiB, which is what ``bucket_cap_mb`` and ``nvidia-smi`` count in."""
    if abs(size_bytes) < 1024:
        return f"{size_bytes:,.0f} B"
    value, unit = (size_bytes / 1024, "KiB") if abs(size_bytes) < MIB else (size_bytes / MIB, "MiB")
    return f"{value:,.1f}".removesuffix(".0") + f" {unit}"


def format_time(time_us: float) -> str:
    size = abs(time_us)
    if size >= 1e6:
        return f"{time_us / 1e6:,.2f} s"
    if size >= 1e5:
        return f"{time_us / 1e3:.0f} ms"
    return f"{time_us / 1e3:.1f} ms" if size >= 1e3 else f"{time_us:.0f} µs"


def format_rate(bytes_per_s: float) -> str:
    """Write a bandwidth in powers of ten, as nccl-tests does."""
    for scale, unit in ((1e9, "GB/s"), (1e6, "MB/s")):
        if bytes_per_s >= scale:
            return f"{bytes_per_s / scale:,.1f} {unit}"
    return f"{bytes_per_s / 1e3:,.1f} kB/s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
