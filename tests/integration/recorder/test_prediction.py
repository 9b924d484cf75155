"""``predict`` against real DDP, and the bucket rule against torch's reducer on random models."""

import copy
import os
import random

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.recorder import predict
from tests.support.ddp_jobs import WIDTH, Net, reducer_buckets
from tests.support.gloo import run_ranks
from tests.support.layouts import reported

RANDOM_MODELS = 300
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]


class RandomModel(nn.Module):
    """Parameters that are used in a random order. Sizes are multiples of one unit, so sums often hit a cap exactly."""

    def __init__(self, rng, unit_bytes, leaves_some_unused):
        super().__init__()
        dtypes = rng.sample(DTYPES, rng.randint(1, 4))
        self.weights = nn.ParameterList()
        for _ in range(rng.randint(2, 14)):
            dtype = rng.choice(dtypes)
            elements = rng.choice([1, 1, 2, 3, 8]) * unit_bytes // dtype.itemsize + rng.choice([0, 0, 0, -1, 1])
            self.weights.append(nn.Parameter(torch.zeros(elements, dtype=dtype)))
        self.order = rng.sample(range(len(self.weights)), len(self.weights))
        for index in self.order[1:]:
            if rng.random() < 0.1:
                self.weights[index].requires_grad_(False)
        if leaves_some_unused:
            del self.order[rng.randint(1, len(self.order)) :]

    def forward(self, total):
        for index in self.order:
            total = total + self.weights[index][0].abs().float()
        return total


def random_case(seed):
    rng = random.Random(seed)
    options = {name: True for name in ("find_unused_parameters", "static_graph") if rng.random() < 0.3}
    leaves_some_unused = bool(options)
    unit_bytes, caps = 1024, rng.choice(["one", "one", "one", "list", "list", "default"])
    if caps == "one":
        options["bucket_cap_mb"] = rng.randint(0, 9) * unit_bytes / MIB
    elif caps == "list":
        options["bucket_cap_mb_list"] = [rng.randint(1, 9) * unit_bytes / MIB for _ in range(rng.randint(1, 4))]
    else:
        unit_bytes = MIB // 4
    os.environ["DDP_SET_LAST_BUCKET_CAP"] = rng.choice("0001")
    return RandomModel(rng, unit_bytes, leaves_some_unused), options


def random_layouts():
    results = []
    for seed in range(RANDOM_MODELS):
        model, options = random_case(seed)
        predicted = predict(model, torch.zeros(1), **options)
        ddp = DistributedDataParallel(model, **options)
        for _ in range(3):
            ddp(torch.zeros(1)).backward()
        results.append((seed, options, predicted, reducer_buckets(ddp)))
    return results


def test_the_rule_gives_the_real_reducers_buckets_in_its_order_on_random_models():
    (results,) = run_ranks(random_layouts, 1)
    assert [(seed, options) for seed, options, ours, real in results if reported(ours) != real] == []
    buckets = [bucket for _, _, ours, _ in results for bucket in ours]
    assert sum(bucket.bytes == bucket.limit_bytes for bucket in buckets) > 20
    assert {bucket.closed_by for bucket in buckets} == {"limit", "first_limit", "end"}


def test_the_modules_state_and_the_random_generators_are_left_alone():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    inputs = torch.randn(8, 4, requires_grad=True)
    gradient = module[0].weight.grad = torch.ones(4, 4)
    state, running_mean, rng_state = copy.deepcopy(module.state_dict()), module[1].running_mean, torch.get_rng_state()
    with torch.no_grad():
        (bucket,) = predict(module, inputs)
    assert (bucket.bytes, bucket.parameter_count) == (4 * (16 + 4 + 4 + 4), 4)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert module[1].running_mean is running_mean
    assert module[0].weight.grad is gradient
    assert (gradient.sum(), module[0].bias.grad, inputs.grad) == (16, None, None)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_the_older_rule_limits_the_first_bucket_even_when_a_cap_is_passed():
    with torch.device("meta"):
        module = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    sizes = [
        [bucket.bytes // MIB for bucket in predict(module, torch.zeros(1, 512), bucket_cap_mb=2, torch_version=version)]
        for version in ("2.3", "2.13")
    ]
    assert sizes == [[1, 2, 1], [2, 2]]


def with_spare_layer():
    net = Net()
    net.spare = nn.Linear(2, 2)
    return net


@pytest.mark.parametrize(
    ("make", "inputs", "options", "cause"),
    [
        (with_spare_layer, torch.zeros(1, WIDTH), {}, "2 parameters got no gradient, `spare.weight` first"),
        (lambda: Net().requires_grad_(False), torch.zeros(1, WIDTH), {}, "no parameter that requires"),
        (lambda: nn.LazyLinear(2), torch.zeros(1, 2), {}, "lazy parameters"),
        (Net, torch.zeros(1, WIDTH, requires_grad=True) * 2, {}, "Detach"),
        (Net, torch.zeros(1, WIDTH), {"bucket_cap_mb": -1}, "not negative"),
        (Net, torch.zeros(1, WIDTH), {"bucket_cap_mb_list": [float("nan")]}, "finite"),
    ],
)
def test_what_ddp_would_refuse_is_refused_with_the_cause(make, inputs, options, cause):
    with pytest.raises(UsageError, match=cause):
        predict(make(), inputs, **options)
