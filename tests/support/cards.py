"""Which GPU a rank of a test job takes."""

import os

import torch


def own_card(rank, world_size):
    """NCCL refuses two ranks on one card, unless it takes them for two hosts. They then talk through sockets."""
    count = torch.cuda.device_count()
    if world_size > count:
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return rank % count
