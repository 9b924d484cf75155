"""Scripts that leave a context on another rank's GPU as they start.

None calls ``empty_cache``, which makes no context in torch 2.14. Its advice is that of a script that sets no device.
"""

import torch
import torch.distributed as dist

from tests.support.habits import pasted, quoted
from tests.support.mishaps import join, local_rank, mishap, ones, train

WINDOW = ("--skip", "3", "--steps", "2")


def stray(cause, words="`torch.cuda.set_device(local_rank)`", flags=(*WINDOW, "--watch-startup"), **options):
    return mishap("extra-context", cause, words, start={"flags": flags} | options.pop("start", {}), **options)


def set_device_as_advised(found):
    if found:
        pasted(quoted(found, "set_device"), torch=torch, local_rank=local_rank())


def train_and_count_contexts(found):
    train()
    contexts = sum(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
    assert not found or contexts == 1, f"torch counts {contexts} contexts"


def early(found, call):
    """Make the call before the script's own ``set_device``."""
    set_device_as_advised(found)
    join(sets_device=False)
    call()
    torch.cuda.set_device(local_rank())
    train_and_count_contexts(found)


@stray("A barrier puts")
def waits_at_a_barrier_first(found):
    early(found, dist.barrier)


@stray("Pinning host memory")
def pins_memory_first(found):
    early(found, lambda: torch.ones(8).pin_memory())


@stray("free memory", "`torch.cuda.mem_get_info()`")
def asks_for_the_free_memory_of_gpu_0(found):
    early(found, lambda: eval(quoted(found, "mem_get_info")) if found else torch.cuda.mem_get_info(0))


@stray("An object collective", "Move tensors to the CPU")
def broadcasts_a_tensor_as_an_object(found):
    join()
    dist.broadcast_object_list([ones(8).cpu() if found else ones(8)])
    train_and_count_contexts(found)


@stray("Contexts on every GPU", "Move tensors to the CPU", WINDOW, start={"ranks": 3}, cards=3)
def gathers_tensors_as_objects(found):
    join()
    dist.all_gather_object([None] * dist.get_world_size(), ones(8).cpu() if found else ones(8))
    train_and_count_contexts(found)


@stray("was likely never called", flags=WINDOW)
def never_sets_its_device(found):
    set_device_as_advised(found)
    join(sets_device=False)
    torch.cuda.synchronize()
    train_and_count_contexts(found)


#: What a module does that starts CUDA on the current device when it is imported.
IMPORT = "import ctypes; ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(8))"
SET_DEVICE = "import os, torch; torch.cuda.set_device(int(os.environ['LOCAL_RANK']))"
ONE_GPU = "import os; os.environ.update(CUDA_VISIBLE_DEVICES=os.environ['LOCAL_RANK'], LOCAL_RANK='0')"


def importing(words, advised):
    return stray("when it is imported", words, WINDOW, start={"opening": IMPORT}, advised={"opening": advised})


@importing("before that import", f"{SET_DEVICE}\n{IMPORT}")
def imports_a_module_that_starts_cuda(found):
    join()
    train_and_count_contexts(found)


@importing("`CUDA_VISIBLE_DEVICES`", f"{ONE_GPU}\n{IMPORT}")
def shows_all_gpus_to_such_a_module(found):
    join()
    train_and_count_contexts(found)
