import pytest

from ddp_buckets_plugin.model.record import RecordedGpu
from ddp_buckets_plugin.model.trace import TraceHeader
from ddp_buckets_plugin.model.units import MIB
from tests.support.memory import account, contexts, gpu_trace, record, recorded_gpu, two_ranks
from tests.support.nvidia_smi import FORMS, Card, Process, apps_csv, bare_csv, query, stray_context_cards, table
from tests.support.traces import make_trace

STRAY = [[], [(0, 575)]]
CARDS = stray_context_cards()
HEALTHY = [Card(0, [Process(1000, 3614)]), Card(1, [Process(1001, 3614)])]


def gpus_of(result):
    return [placement.gpu for placement in result.placements.values()]


def owners(result):
    return [[process.rank for process in gpu.processes or ()] for gpu in result.gpus]


@pytest.mark.parametrize("host", ["node1", None])
@pytest.mark.parametrize("form", FORMS)
def test_processes_are_joined_by_pid(form, host):
    result = account(two_ranks(host=host), {"nvidia-smi.txt": FORMS[form](CARDS)})
    assert contexts(result) == STRAY
    assert owners(result) == [[0, 1], [1]]
    assert [memory.total_bytes for memory in result.ranks.values()] == [4189 * MIB, 3614 * MIB]


def test_a_trace_without_gpu_activity_is_placed_where_its_process_holds_the_most():
    traces = [make_trace(header=TraceHeader(pid=pid)) for pid in (1000, 1001)]
    result = account(traces, {"nvidia-smi.txt": table(CARDS)})
    assert (gpus_of(result), contexts(result)) == ([0, 1], STRAY)


def test_gpus_have_the_hosts_numbers_whatever_cuda_visible_devices_says():
    cards = [
        Card(0, []),
        Card(1, []),
        Card(2, [Process(1001, 3614)]),
        Card(3, [Process(1000, 3614), Process(1001, 575)]),
    ]
    result = account(two_ranks(), {"nvidia-smi.txt": table(cards)})
    assert (gpus_of(result), contexts(result)) == ([3, 2], [[], [(3, 575)]])


def test_swapped_ordinals_do_not_make_the_context_pass_for_the_ranks_own_gpu():
    cards = [Card(0, [Process(1001, 3614)]), Card(1, [Process(1000, 3614), Process(1001, 575)])]
    assert contexts(account(two_ranks(), {"nvidia-smi.txt": table(cards)})) == [[], [(1, 575)]]


def test_a_capture_of_one_gpu_shows_the_context_and_claims_nothing_about_the_other():
    result = account(two_ranks(), {"nvidia-smi.txt": table(CARDS[:1])})
    assert (gpus_of(result), contexts(result)) == ([0, 1], [None, [(0, 575)]])


def test_a_csv_without_idle_gpus_takes_numbers_from_the_ranks():
    traces = [gpu_trace(rank + 2, 1000 + rank, visible=4) for rank in range(2)]
    result = account(traces, {"nvidia-smi.csv": bare_csv(CARDS)})
    assert contexts(result) == [[], [(2, 575)]]
    assert "does not number its GPUs" in result.summary.notes[0]


def test_the_ranks_pids_tell_which_bare_number_of_a_csv_is_the_size():
    text = "".join(f"{process.mib}, {card.uuid}, {process.pid}\n" for card in CARDS for process in card.processes)
    assert contexts(account(two_ranks(), {"nvidia-smi.csv": text})) == STRAY
    assert "first was taken as the pid" in account([gpu_trace(0, 5)], {"nvidia-smi.csv": text}).summary.notes[1]


def test_a_csv_from_the_host_completes_a_table_from_the_container():
    hidden = [Card(0, []), Card(1, None, unlisted_mib=4189), Card(2, None, unlisted_mib=3614)]
    listed = [Card(card.index + 1, card.processes) for card in CARDS]
    result = account(two_ranks(), {"nvidia-smi.txt": table(hidden), "nvidia-smi.csv": apps_csv(listed)})
    assert contexts(result) == [[], [(1, 575)]]
    assert [(gpu.index, gpu.total_bytes, len(gpu.processes)) for gpu in result.gpus] == [
        (index, 16384 * MIB, count) for index, count in enumerate((0, 2, 1))
    ]


@pytest.mark.parametrize("host", ["node1", None])
def test_several_files_of_one_host_list_each_gpu_once(host):
    files = {"nvidia-smi.before.txt": table([Card(0, []), Card(1, [])]), "nvidia-smi.during.txt": query(CARDS)}
    result = account(two_ranks(host=host), files | {"nvidia-smi.csv": apps_csv(CARDS)})
    assert (owners(result), contexts(result)) == ([[0, 1], [1]], STRAY)


def test_of_repeated_samples_the_one_under_full_load_is_used():
    starting = [Card(0, [Process(1000, 300)]), Card(1, [Process(1001, 300)])]
    text = "".join(map(table, (starting, HEALTHY, CARDS, [Card(0, []), Card(1, [])])))
    result = account(two_ranks(), {"nvidia-smi.txt": text})
    assert contexts(result) == STRAY
    assert "4 samples" in result.summary.notes[0]


def test_equal_pids_on_two_hosts_are_kept_apart_by_the_file_names():
    traces = two_ranks(host="node1.example.org") + two_ranks(host="node2.example.org")
    result = account(traces, {"nvidia-smi.node1.txt": table(HEALTHY), "nvidia-smi.NODE2.txt": table(CARDS)})
    assert contexts(result) == [[], [], *STRAY]


def test_equal_pids_on_two_hosts_and_a_file_without_a_host_attribute_nothing():
    result = account(two_ranks() + two_ranks(host="node2"), {"nvidia-smi.txt": table(CARDS)})
    assert contexts(result) == [None] * 4
    assert [(problem.id, problem.file) for problem in result.problems] == [("ambiguous-capture", "nvidia-smi.txt")]


def test_the_file_of_a_host_without_traces_is_not_joined_to_equal_pids():
    assert contexts(account(two_ranks(), {"nvidia-smi.node2.txt": table(CARDS)}, world_size=4)) == [None, None]


@pytest.mark.parametrize("label", ["during", "2026-01-05", "node1-late"])
def test_a_label_that_is_no_host_does_not_keep_pids_from_joining(label):
    assert contexts(account(two_ranks(), {f"nvidia-smi.{label}.txt": table(CARDS)}, world_size=4)) == STRAY


@pytest.mark.parametrize("hosts", [("node1", "node2"), (None, None)])
def test_one_file_with_the_tables_of_two_hosts(hosts):
    traces = two_ranks(host=hosts[0]) + [gpu_trace(rank, 2000 + rank, host=hosts[1]) for rank in range(2)]
    result = account(traces, {"nvidia-smi.txt": table(HEALTHY) + table(stray_context_cards(2000, 2001))})
    assert contexts(result) == [[], [], *STRAY]


def test_in_a_container_sizes_do_not_tie_a_process_to_a_rank():
    result = account(two_ranks(), {"nvidia-smi.txt": table(stray_context_cards(70, 71))})
    assert (contexts(result), owners(result)) == ([None, None], [[None, None], [None]])
    assert "--pid=host" in result.summary.notes[0]


@pytest.mark.parametrize(("pids", "notes"), [((70, 71), 0), ((80, 81), 1)], ids=["this job", "another"])
def test_the_recorders_own_list_shows_whose_a_capture_is(pids, notes):
    gpus = [recorded_gpu(card, card.index) for card in stray_context_cards(70, 71)]
    traces = [gpu_trace(rank, 1000 + rank, record=record(rank, gpus)) for rank in range(2)]
    result = account(traces, {"nvidia-smi.txt": table(stray_context_cards(*pids))})
    assert result.summary.notes.count("nvidia-smi.txt lists no process of this run, so it is not used.") == notes


def test_without_a_way_to_join_a_process_on_two_gpus_is_still_shown():
    result = account(two_ranks(profiled=False), {"nvidia-smi.txt": table(stray_context_cards(70, 71))})
    [stray] = result.summary.unattributed_contexts
    assert (stray.pid, stray.gpu, stray.bytes, stray.main_gpu, stray.likely_ours) == (71, 0, 575 * MIB, 1, False)
    assert contexts(result) == [None, None]
    assert "--pid=host" in result.summary.notes[0]


@pytest.mark.parametrize(("mib", "found"), [(4800, []), (575, [False])], ids=["works-on-both", "small-on-one"])
def test_in_a_container_a_second_job_on_our_gpus_is_not_taken_for_ours(mib, found):
    cards = [Card(0, [Process(70, 3614), Process(99, mib)]), Card(1, [Process(71, 3614), Process(99, 5000)])]
    result = account(two_ranks(profiled=False), {"nvidia-smi.txt": table(cards)})
    assert [stray.likely_ours for stray in result.summary.unattributed_contexts] == found


def test_the_context_of_a_rank_whose_trace_is_missing_is_shown():
    result = account(two_ranks()[:1], {"nvidia-smi.txt": table(CARDS)}, world_size=2)
    assert [(stray.pid, stray.likely_ours) for stray in result.summary.unattributed_contexts] == [(1001, True)]


@pytest.mark.parametrize(
    "cards",
    [
        [Card(index, [Process(70 + index, 9000)], name="NVIDIA A10G") for index in range(2)],
        [Card(index, [Process(70 + index, 400)]) for index in range(2)],
    ],
    ids=["other-cards", "too-small"],
)
def test_a_capture_of_another_job_is_not_attributed(cards):
    result = account(two_ranks(), {"nvidia-smi.txt": table(cards)})
    assert owners(result) == [[None], [None]]
    assert {memory.scope for memory in result.ranks.values()} == {"allocator"}
    assert "another job" in result.summary.notes[0]


def test_the_record_joins_ordinals_to_nvml_by_uuid_with_host_pids():
    cards = stray_context_cards(70, 71)
    records = [record(1 - rank, [recorded_gpu(card, 1 - card.index) for card in cards]) for rank in range(2)]
    result = account([gpu_trace(1 - rank, 1000 + rank, record=records[rank]) for rank in range(2)])
    assert (gpus_of(result), contexts(result)) == ([0, 1], STRAY)


def test_a_capture_gives_the_size_of_a_context_that_the_record_saw_without_nvml():
    def recorded(rank):
        gpus = (RecordedGpu(ordinal=c.index, uuid=c.uuid[4:], has_context=c.index in (0, rank)) for c in CARDS)
        return gpu_trace(rank, 1000 + rank, record=record(rank, gpus))

    assert contexts(account([recorded(0), recorded(1)])) == [[], [(0, None)]]
    assert contexts(account([recorded(0), recorded(1)], {"nvidia-smi.txt": query(CARDS)})) == STRAY


def test_1024_ranks_with_the_same_pids_on_every_host():
    traces = [gpu_trace(rank % 8, 1000 + rank % 8, host=f"node{rank // 8}", visible=8) for rank in range(1024)]
    cards = [Card(gpu, [Process(1000 + gpu, 3614)]) for gpu in range(8)]
    cards[0].processes += [Process(1000 + gpu, 575) for gpu in range(1, 8)]
    result = account(traces, {f"nvidia-smi.node{host}.txt": table(cards) for host in range(128)})
    assert contexts(result) == ([[]] + [[(0, 575)]] * 7) * 128
    assert len(result.gpus) == 1024
