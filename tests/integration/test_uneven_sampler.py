import pytest

torch = pytest.importorskip("torch")

from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

from ddp_buckets_plugin.recorder.sampler import UnevenSampler  # noqa: E402
from tests.support.gloo import run_ranks  # noqa: E402


def samplers(sample_count, sizes, **options):
    return [UnevenSampler(range(sample_count), sizes, rank=rank, **options) for rank in range(len(sizes))]


def sizes_by_step(sample_count, sizes, **options):
    return [[len(batch) for batch in step] for step in zip(*samplers(sample_count, sizes, **options), strict=True)]


@pytest.mark.parametrize("sizes", [[1], [6, 2], [1, 1, 1], [2, 1, 1, 1], [5, 1, 3], [43, 21]])
def test_every_dataset_size_is_covered_once_in_equal_steps_with_weights_that_count_each_sample_alike(sizes):
    for sample_count in range(len(sizes), 2 * sum(sizes) + len(sizes) + 1):
        ranks = samplers(sample_count, sizes)
        steps = list(zip(*ranks, strict=True))

        assert sorted(index for step in steps for batch in step for index in batch) == list(range(sample_count))
        assert {len(sampler) for sampler in ranks} == {len(steps)}
        for number, step in enumerate(steps):
            per_sample = [s.loss_weight(number) / len(batch) / len(sizes) for s, batch in zip(ranks, step, strict=True)]
            assert per_sample == pytest.approx([1 / sum(map(len, step))] * len(sizes))


@pytest.mark.parametrize(
    ("sample_count", "sizes", "expected"),
    [
        (12, [6, 2], [[6, 2], [3, 1]]),
        (17, [6, 2], [[6, 2], [6, 1], [1, 1]]),
        (7, [1, 1, 1], [[1, 1, 1], [2, 1, 1]]),
    ],
    ids=["in proportion", "fewer samples than ranks", "none to borrow"],
)
def test_the_last_batch(sample_count, sizes, expected):
    assert sizes_by_step(sample_count, sizes) == expected


def test_drop_last_keeps_only_full_batches():
    assert sizes_by_step(23, [6, 2], drop_last=True) == [[6, 2], [6, 2]]


def test_the_order_changes_with_the_epoch_and_only_then():
    sampler = UnevenSampler(range(64), [6, 2], rank=0)
    first, again = list(sampler), list(sampler)
    sampler.set_epoch(1)

    assert first == again != list(sampler)


def test_without_shuffling_ranks_take_consecutive_samples():
    assert [list(s) for s in samplers(8, [3, 1], shuffle=False)] == [[[0, 1, 2], [4, 5, 6]], [[3], [7]]]


@pytest.mark.parametrize(
    ("sample_count", "sizes", "rank", "message"),
    [
        (9, [], 0, "at least 1"),
        (9, [2, 0], 0, "at least 1"),
        (9, [2, 1], 2, "rank 2 has no entry"),
        (9, [2, 1], None, "init_process_group"),
        (1, [2, 1], 0, "cannot give each of 2 ranks"),
    ],
)
def test_bad_arguments_are_explained(sample_count, sizes, rank, message):
    with pytest.raises(ValueError, match=message):
        UnevenSampler(range(sample_count), sizes, rank=rank)


def test_a_step_count_that_runs_on_across_epochs_is_refused():
    with pytest.raises(IndexError, match="count from 0 in each epoch"):
        UnevenSampler(range(8), [3, 1], rank=0).loss_weight(2)


def model_and_data(batch_norm=False):
    torch.manual_seed(0)
    middle = torch.nn.BatchNorm1d(7) if batch_norm else torch.nn.Tanh()
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), middle, torch.nn.Linear(7, 1)).double()
    return model, TensorDataset(torch.arange(17), torch.randn(17, 5).double(), torch.randn(17, 1).double())


def gradient_of(model, inputs, targets, weight=1.0):
    model.zero_grad()
    (torch.nn.functional.mse_loss(model(inputs), targets) * weight).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def train_one_epoch(weighted, batch_norm):
    model, data = model_and_data(batch_norm)
    wrapper = DistributedDataParallel(model)
    sampler = UnevenSampler(data, [6, 2], drop_last=batch_norm)
    loader = DataLoader(data, batch_sampler=sampler, num_workers=1, multiprocessing_context="fork")
    return [
        (indices.tolist(), gradient_of(wrapper, inputs, targets, sampler.loss_weight(step) if weighted else 1.0))
        for step, (indices, inputs, targets) in enumerate(loader)
    ]


CASES = {"weighted": (True, False), "unweighted": (False, False), "batch norm": (True, True)}


def train_all_cases():
    with pytest.raises(ValueError, match="3 entries, but the job has 2 ranks"):
        UnevenSampler(range(9), [1, 1, 1])
    return {name: train_one_epoch(*case) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def errors():
    """By case, each step's relative distance between DDP's gradient and that of one batch of the same samples."""
    first, second = run_ranks(train_all_cases, 2)
    found = {name: [] for name in CASES}
    for name, (_, batch_norm) in CASES.items():
        model, data = model_and_data(batch_norm)
        for (indices, gradient), (more_indices, _) in zip(first[name], second[name], strict=True):
            expected = gradient_of(model, *data[indices + more_indices][1:])
            found[name].append(float((gradient - expected).norm() / expected.norm()))
    return found


def test_real_ddp_gets_the_gradient_of_one_large_batch_in_every_step(errors):
    assert len(errors["weighted"]) == 3
    assert max(errors["weighted"]) < 1e-14


@pytest.mark.parametrize("case", ["unweighted", "batch norm"])
def test_it_does_not_without_the_weights_or_with_batch_norm(errors, case):
    assert errors[case][0] > 0.05
