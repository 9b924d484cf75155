"""Questions that torch cannot answer, put to the CUDA driver itself.

``cuInit`` is never called. Until someone else has called it, each function here fails and changes nothing.
"""

import ctypes
import functools
import sys
import uuid


def device_uuid(ordinal: int) -> uuid.UUID | None:
    driver = _library()
    if driver is None:
        return None
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    # The second version names a MIG instance rather than its GPU.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or getattr(driver, "cuDeviceGetUuid", None)
    if get_uuid is None or driver.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(raw, device):
        return None
    return uuid.UUID(bytes=raw.raw)


def ordinals_with_context() -> list[int]:
    driver, count = _library(), ctypes.c_int()
    if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [ordinal for ordinal in range(count.value) if _has_context(driver, ordinal)]


def _has_context(driver: ctypes.CDLL, ordinal: int) -> bool:
    device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuDeviceGet(ctypes.byref(device), ordinal):
        return False
    return not driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)) and bool(active)


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
