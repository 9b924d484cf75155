import pytest

from ddp_buckets_plugin.model.record import RecordedContext, RecordedGpu
from ddp_buckets_plugin.model.trace import Phase
from tests.support.memory import account, allocations, allocator, contexts, gpu_trace, kernels, record, two_ranks
from tests.support.nvidia_smi import Card, Process, table


def second_rank_context(trace, cards=None):
    [context] = account([gpu_trace(0, 1000), trace], cards and {"nvidia-smi.txt": table(cards)}).ranks[1].extra_contexts
    return context


def recorded_trace(current_device=1, **other_gpu):
    gpus = [RecordedGpu(ordinal=0, has_context=True, **other_gpu), RecordedGpu(ordinal=1, has_context=True)]
    return gpu_trace(1, 1001, record=record(1, gpus, current_device=current_device))


def test_a_plain_trace_says_not_recorded_and_how_to_record():
    result = account(two_ranks())
    assert contexts(result) == [None, None]
    assert "not recorded" in result.summary.summary
    assert all("nvidia-smi" in text for text in (result.summary.summary, result.ranks[0].unknown["extra_contexts"]))


@pytest.mark.parametrize(
    "evidence",
    [{"compute": kernels(0, *[1] * 99)}, {"allocations": allocations((1, 2700, 2914), (0, 1, 2))}],
    ids=["kernel", "allocation"],
)
def test_activity_on_a_second_gpu_is_a_context_of_unknown_size(evidence):
    context = second_rank_context(gpu_trace(1, 1001, **evidence))
    assert (context.gpu, context.bytes, context.working, context.cause) == (0, None, False, "stray_tensor")


def test_a_rank_that_spreads_its_model_over_two_gpus_is_working_on_both():
    assert second_rank_context(gpu_trace(1, 1001, visible=3, compute=kernels(1, 1, 2))).working


def test_heavy_work_on_another_ranks_gpu_is_a_mistake_all_the_same():
    assert not second_rank_context(gpu_trace(1, 1001, compute=kernels(1, 1, 0))).working


def test_data_parallel_works_on_all_its_gpus():
    trace = gpu_trace(0, 1000, phases=(Phase("data_parallel_forward", 0, 1),))
    cards = [Card(0, [Process(1000, 4189)]), Card(1, [Process(1000, 3614)])]
    [context] = account([trace], {"nvidia-smi.txt": table(cards)}).ranks[0].extra_contexts
    assert context.working


def test_rocm_kernel_devices_are_not_ordinals():
    result = account([gpu_trace(rank, 1000 + rank, rocm=True, compute=kernels(rank + 2)) for rank in range(2)])
    assert contexts(result) == [None, None]
    assert [placement.gpu for placement in result.placements.values()] == [0, 1]


@pytest.mark.parametrize(
    ("own_mib", "other_mib", "found"), [(3614, 0, []), (3614, 3, []), (0, 0, None), (None, None, [(0, None)])]
)
def test_rows_without_a_size(own_mib, other_mib, found):
    cards = [Card(0, [Process(1000, own_mib), Process(1001, other_mib)]), Card(1, [Process(1001, own_mib)])]
    assert contexts(account(two_ranks(), {"nvidia-smi.txt": table(cards)}))[1] == found


@pytest.mark.parametrize(("has_context", "found"), [(False, []), (None, None)])
def test_the_record_shows_none_only_if_it_could_ask_about_every_gpu(has_context, found):
    gpus = [RecordedGpu(ordinal=0, has_context=True), RecordedGpu(ordinal=1, has_context=has_context)]
    assert contexts(account([gpu_trace(0, 1000, record=record(0, gpus))])) == [found]


def watched(call):
    return {"context": RecordedContext(stage="startup", location="train.py:12", call=call)}


@pytest.mark.parametrize(
    ("signs", "cause"),
    [
        ({}, None),
        ({"allocator": allocator(500, 520), "current_device": 0}, "checkpoint"),
        ({"allocator": allocator(0, 0), "current_device": 0}, "device_not_set"),
        ({"context": RecordedContext(stage="start")}, "before_script"),
        ({"context": RecordedContext(stage="training", iteration=3)}, "during_training"),
        (watched("torch.load"), "checkpoint"),
        (watched("torch.cuda.empty_cache"), "empty_cache"),
        (watched("torch.distributed.barrier"), "barrier"),
        (watched("torch.cuda.mem_get_info"), "memory_query"),
        (watched("Tensor.pin_memory"), "pinning"),
        (watched("torch.distributed.all_gather_object"), "object_collective"),
    ],
)
def test_the_cause_follows_the_sign(signs, cause):
    assert second_rank_context(recorded_trace(**signs)).cause == cause


def test_a_watched_start_up_names_the_line():
    assert (
        second_rank_context(recorded_trace(**watched("torch.load"))).since
        == "It appeared at `train.py:12`, in `torch.load`."
    )


def test_a_filled_matrix_has_a_cause_of_its_own():
    cards = [Card(gpu, [Process(1000 + rank, 3614 if rank == gpu else 575) for rank in range(3)]) for gpu in range(3)]
    result = account([gpu_trace(rank, 1000 + rank, visible=3) for rank in range(3)], {"nvidia-smi.txt": table(cards)})
    assert {context.cause for memory in result.ranks.values() for context in memory.extra_contexts} == {"every_gpu"}
    assert [len(own) for own in contexts(result)] == [2, 2, 2]
