"""Bad habits in how a job's ranks are connected, and in where they are placed.

NCCL reads its variables at a group's first call, so a habit sets them as the job's script would.
"""

import os
import re

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.support.gpu_habits import probe_the_link
from tests.support.habits import habit, mlp, quoted, stepping
from tests.support.split_habits import split_layers

LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "nccl.%h.%p.log"}


def started_with(found, **variables):
    """The second run lacks the variables that the advice says to unset, and no others."""
    unset = " ".join(re.findall(r"[Uu]nset ((?:`\w+`(?: and )?)+)", found.fix)) if found else ""
    os.environ.update(LOGGING | {name: value for name, value in variables.items() if f"`{name}`" not in unset})
    return stepping()


@habit("slow-transport", "Unset `NCCL_P2P_DISABLE` and `NCCL_SHM_DISABLE`", quirks=["no_infiniband"])
def disables_the_ways_within_a_host(found):
    return started_with(found, NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")


@habit("slow-transport", "Unset `NCCL_IB_DISABLE`", hosts=2)
def disables_infiniband(found):
    return started_with(found, NCCL_IB_DISABLE="1")


@habit("slow-transport", "Unset `NCCL_P2P_DISABLE`", ranks=4, hosts=2)
def disables_everything(found):
    return started_with(found, NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_IB_DISABLE="1")


@habit("slow-transport", "Unset `NCCL_IB_HCA`", hosts=2)
def names_the_adapters_of_another_cluster(found):
    return started_with(found, NCCL_IB_HCA="mlx4")


@habit("slow-transport", "unset `NCCL_NET`", hosts=2)
def asks_for_sockets(found):
    return started_with(found, NCCL_NET="Socket")


def in_a_container(found, quirk):
    return started_with(found, **{} if found else {"PAPER_GPU_QUIRKS": f"{os.environ['PAPER_GPU_QUIRKS']},{quirk}"})


@habit("slow-transport", "`ibv_devinfo`", hosts=2)
def sees_no_adapter(found):
    return in_a_container(found, "no_infiniband")


@habit("slow-transport", "`libibverbs`", hosts=2)
def lacks_the_verbs_library(found):
    return in_a_container(found, "no_verbs")


@habit("slow-transport", "`--ipc=host`", quirks=["no_infiniband"])
def has_a_container_for_each_rank(found):
    return in_a_container(found, "isolated")


@habit("slow-transport", "`NCCL_SOCKET_IFNAME`", hosts=2, quirks=["no_infiniband"])
def sends_over_the_slow_interface(found):
    """These hosts have only Ethernet, so the finding stays, without that advice."""
    return started_with(found, **{quoted(found, "IFNAME"): "eth1"} if found else {})


@habit("low-bandwidth", "their variables", ranks=4, hosts=2)
def differs_from_its_link_test(found):
    probe_the_link()
    if not found:
        os.environ["NCCL_IB_DISABLE"] = "1"
    return stepping(DistributedDataParallel(mlp(), process_group=dist.new_group()))


@habit("exposed-communication", "cross the network", ranks=4, hosts=2, link_gbytes=200, network_gbytes=5, slowdown=4)
def splits_its_layers_across_hosts(found):
    """A host has the ranks of one row of the mesh."""
    mesh = dist.init_device_mesh("cuda", (2, 2))
    data, tensor = (0, 1) if found else (1, 0)
    return split_layers(mesh.get_group(tensor), mesh.get_group(data))
