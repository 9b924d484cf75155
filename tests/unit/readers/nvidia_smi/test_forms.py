import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.readers.nvidia_smi import read_capture
from ddp_buckets_plugin.readers.sniff import is_capture_name
from tests.support.nvidia_smi import FORMS, Card, Process, apps_csv, query, stray_context_cards, table, xml

CARDS = stray_context_cards()
EXPECTED = [[(1000, 3614 * MIB), (1001, 575 * MIB)], [(1001, 3614 * MIB)]]


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


WAYS_TO_SAVE = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "prompt": lambda text: f"(env) me@box:~$ nvidia-smi --format=csv,noheader\n{text}me@box:~$ ".encode(),
    "slurm": lambda text: prefixed(" 0: ", text).encode(),
    "pdsh": lambda text: prefixed("node-1: ", text).encode(),
    "fence": lambda text: f"Here is mine, taken today:\n\n```\n{text}```\nAny idea?".encode(),
    "indented": lambda text: prefixed("    ", text).encode(),
    "spaces-collapsed": lambda text: "\n".join(" ".join(line.split()) for line in text.split("\n")).encode(),
    "semicolons": lambda text: text.replace(", ", ";").encode(),
    "tabs": lambda text: text.replace(", ", "\t").encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
}


def samples(text):
    return read_capture(text if isinstance(text, bytes) else text.encode(), "nvidia-smi.txt").samples


def sizes(sample):
    return [gpu.processes and [(process.pid, process.size_bytes) for process in gpu.processes] for gpu in sample]


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same_however_it_was_saved(form, way):
    [sample] = samples(WAYS_TO_SAVE[way](FORMS[form](CARDS)))
    assert sizes(sample) == EXPECTED


@pytest.mark.parametrize("write", [table, query, xml])
def test_full_forms_describe_the_cards(write):
    [sample] = samples(write(CARDS))
    assert [(gpu.index, gpu.name, gpu.bus_id, gpu.used_bytes, gpu.total_bytes) for gpu in sample] == [
        (0, "Tesla V100-SXM2-16GB", "00000000:18:00.0", 4189 * MIB, 16384 * MIB),
        (1, "Tesla V100-SXM2-16GB", "00000000:19:00.0", 3614 * MIB, 16384 * MIB),
    ]


@pytest.mark.parametrize("form", FORMS)
def test_repeats_are_separate_samples(form):
    early = [Card(0, [Process(1000, 300)])]
    later = apps_csv(CARDS, header=False) if form == "csv" else FORMS[form](CARDS)
    assert [sizes(sample) for sample in samples(FORMS[form](early) + later)] == [[[(1000, 300 * MIB)]], EXPECTED]


@pytest.mark.parametrize("form", ["table", "query", "xml", "csv"])
def test_a_last_repeat_cut_off_by_stopping_the_tool_is_dropped(form):
    text = FORMS[form](CARDS)
    assert sizes(samples(text + text[: text.rindex("1001")])[0]) == EXPECTED


@pytest.mark.parametrize("form", ["table", "query", "xml", "csv"])
def test_no_cut_gives_a_wrong_size_and_a_cut_within_a_row_is_named(form):
    text = FORMS[form](CARDS)
    for end in range(text.index("1001"), len(text)):
        try:
            found = [row for gpu in sizes(samples(text[:end])[0]) for row in gpu or ()]
        except InputError:
            continue
        assert set(found) <= {row for gpu in EXPECTED for row in gpu}, text[:end][-80:]
    with pytest.raises(InputError, match=r"nvidia-smi\.txt: .*cut short"):
        samples(text[: text.rindex("1001") + 2])


def test_a_query_cut_between_two_gpus_is_named():
    text = query([*CARDS, Card(2, [])])
    with pytest.raises(InputError, match="cut short"):
        samples(text[: text.rindex("GPU 0000")])


def test_tables_of_hosts_that_printed_at_once_are_told_apart():
    one, other = prefixed("0: ", table(CARDS)), prefixed("1: ", table(stray_context_cards(7, 8)))
    mixed = "".join(a + b for a, b in zip(one.splitlines(True), other.splitlines(True), strict=True))
    assert [sample[0].processes[0].pid for sample in samples(mixed)] == [1000, 7]


def test_an_empty_list_means_hidden_unless_the_table_says_otherwise():
    assert sizes(samples(table([Card(0, None)]))[0]) == [None]
    assert sizes(samples(table([Card(0, [])]))[0]) == [()]


def test_the_process_list_alone_is_enough():
    text = table(CARDS)
    assert sizes(samples(text[text.index("| Processes") :])[0]) == EXPECTED


@pytest.mark.parametrize("form", ["table", "query", "xml", "csv"])
def test_odd_characters_in_a_command_line_do_not_disturb_its_row(form):
    [[gpu]] = samples(FORMS[form]([Card(0, [Process(5, 100, "sh R&D [a, b] 12MiB C")])]))
    assert (gpu.processes[0].name, gpu.processes[0].size_bytes) == ("sh", 100 * MIB)


def test_the_prompt_line_names_the_columns_of_a_csv_without_a_header():
    prompt = "$ nvidia-smi --format=csv,noheader,nounits --query-compute-apps=used_memory,gpu_uuid,pid"
    assert sizes(samples(f"{prompt}\n575, GPU-ab, 1001\n")[0]) == [[(1001, 575 * MIB)]]


def test_the_query_of_gpus_gives_numbers_and_capacities():
    [[gpu]] = samples("index, uuid, name, memory.used [MiB], memory.total [MiB]\n3, GPU-ab, Tesla T4, 5 MiB, 15360 MiB")
    assert (gpu.index, gpu.name, gpu.used_bytes, gpu.total_bytes) == (3, "Tesla T4", 5 * MIB, 15360 * MIB)
    assert gpu.processes is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR\x00\x00\x01\x02", "not text"),
        (b"Failed to initialize NVML: Driver/library version mismatch\n", "version mismatch"),
        (b"NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", "NVIDIA driver"),
        (b"bash: nvidia-smi: command not found\n", "command not found"),
        (b"my notes\n", "no table"),
        (b"pid, used_gpu_memory [MiB]\n1000, 575 MiB\n", "line 2: .*which GPU"),
        (b"gpu_uuid, pid, used_gpu_memory [MiB]\nGPU-ab, 1000, 1.5 MiB\n", '"1.5 MiB" is not a memory size'),
        (b"0, GPU-ab, 4189 MiB, 16384 MiB\n", "without a header"),
        (table(CARDS).replace("575MiB", "").encode(), "process row"),
        (xml(CARDS).replace("</pid>", "", 1).encode(), "malformed"),
        (b'<!DOCTYPE a [<!ENTITY x "xx">]><nvidia_smi_log><gpu id="&x;"/></nvidia_smi_log>', "entities"),
    ],
)
def test_an_unusable_file_names_the_cause(content, cause):
    with pytest.raises(InputError, match=rf"^nvidia-smi\.txt: .*{cause}"):
        samples(content)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(FORMS)), st.floats(0, 1), st.integers(0, 40), st.binary(max_size=8))
def test_damage_gives_a_capture_or_an_input_error(form, where, removed, inserted):
    data = FORMS[form](CARDS).encode()
    at = int(where * len(data))
    try:
        outcome = bool(samples(data[:at] + inserted + data[at + removed :]))
    except InputError as error:
        outcome = str(error).startswith("nvidia-smi.txt: ")
    assert outcome


@pytest.mark.parametrize(
    ("file", "host"),
    [
        ("nvidia-smi.txt", None),
        ("nvidia-smi", None),
        ("logs/NVIDIA_SMI.Node-1.TXT", "Node-1"),
        ("nvidia-smi.node1.example.org.apps.csv", "node1.example.org"),
        ("nvidia_smi_node1.log", "node1"),
        ("nvidia-smi.10.0.0.7.xml", "10.0.0.7"),
    ],
)
def test_the_file_name_gives_the_host(file, host):
    assert is_capture_name(file)
    assert read_capture(table(CARDS).encode(), file).host == host


@pytest.mark.parametrize("file", ["smi.txt", "my-nvidia-smi.txt", "nvidia-smi.sh", "nvidia-smi/notes.txt"])
def test_other_files_are_no_captures(file):
    assert not is_capture_name(file)


DATED = {
    "table": table(CARDS),
    "query": query(CARDS) + "        Latest Timestamp   : 2019/01/02 03:04:05.678\n",
    "xml": xml(CARDS).replace("<attached_gpus>", "<timestamp>Fri May 17 16:52:00 2024</timestamp>\n<attached_gpus>"),
    "csv": "timestamp, gpu_uuid, pid, used_gpu_memory [MiB]\n2024/05/17 16:52:00.123, GPU-ab, 1000, 575 MiB\n",
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("form", DATED)
def test_the_time_of_a_capture_is_read(form, way):
    assert read_capture(WAYS_TO_SAVE[way](DATED[form]), "nvidia-smi.txt").span_s == (1_715_964_720,) * 2


def test_an_impossible_date_costs_only_the_time():
    capture = read_capture(table(CARDS).replace("May 17", "Feb 31").encode(), "nvidia-smi.txt")
    assert (capture.span_s, sizes(capture.samples[0])) == (None, EXPECTED)
