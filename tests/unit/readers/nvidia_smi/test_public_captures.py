import re

import pytest

from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.readers.nvidia_smi import read_capture
from tests.support.shared import DATA, needs_shared, shared_names

pytestmark = needs_shared
FOLDER = DATA / "nvidia-smi"


def gpus_in(path):
    [sample] = read_capture(path.read_bytes(), "nvidia-smi.txt").samples
    return sample


def rows(gpu):
    return sorted((process.pid, process.size_bytes) for process in gpu.processes if not process.graphics_only)


@pytest.mark.parametrize("name", shared_names("nvidia-smi/xml", "*.xml"))
def test_xml_gives_every_process_and_a_capacity(name):
    path = FOLDER / "xml" / name
    [gpu] = gpus_in(path)
    assert [process.pid for process in gpu.processes or ()] == list(
        map(int, re.findall(r"<pid>(\d+)", path.read_text()))
    )
    assert gpu.name
    assert 0 <= gpu.used_bytes < gpu.total_bytes


@pytest.mark.parametrize(
    ("name", "used_mib", "process_counts"),
    [
        ("table.txt", [10807, 10783, 10793, 7996, 5964, 10785, 10823, 7773], [1, 1, 1, 2, 4, 1, 2, 1]),
        ("table_long_pids.txt", [749, 871], [1, 5]),
        ("table_new_format.txt", [749, 871], [1, 5]),
        ("table_no_processes.txt", [10], [0]),
        ("table_no_processes_docker.txt", [10916, 149], [None, None]),
    ],
)
def test_tables_of_old_drivers(name, used_mib, process_counts):
    gpus = gpus_in(FOLDER / "tables" / name)
    assert [gpu.used_bytes // MIB for gpu in gpus] == used_mib
    assert [None if gpu.processes is None else len(gpu.processes) for gpu in gpus] == process_counts


@pytest.mark.parametrize(
    ("machine", "used_mib", "total_mib", "compute_processes"),
    [
        ("h100-mig-590", 11125, 81559, 3),
        ("h200-590", 32362, 143771, 3),
        ("rtx2080-610", 815, 8192, 2),
        ("windows-591", 1296, 8192, 12),
    ],
)
def test_the_three_forms_of_one_machine_agree(machine, used_mib, total_mib, compute_processes):
    [table], [query], [apps] = (
        gpus_in(FOLDER / "recent" / f"{machine}.{form}") for form in ("table.txt", "query.txt", "apps.csv")
    )
    assert rows(table) == rows(query) == rows(apps)
    assert len(rows(table)) == compute_processes
    assert table.bus_id == query.bus_id == apps.bus_id
    assert {(gpu.used_bytes, gpu.total_bytes) for gpu in (table, query)} == {(used_mib * MIB, total_mib * MIB)}


def test_mig_devices_do_not_pass_for_the_card_in_xml():
    assert gpus_in(FOLDER / "xml" / "a100-sxm4-v12.xml")[0].total_bytes == 81920 * MIB
