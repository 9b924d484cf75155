"""Jobs that train more than one thing. Each returns its step, its optimizers and what should be equal on all ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import record
from tests.support.ddp_jobs import trace_steps

BATCH, WIDTH = 6, 16


def _net(hidden=24, width=WIDTH):
    return nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))


def _adam(*models):
    return torch.optim.Adam([weight for model in models for weight in model.parameters()])


def _batch(width=WIDTH):
    return torch.randn(BATCH, width)


def _update(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def _passes_through(models, order, set_to_none=True):
    optimizer = _adam(*models)

    def step():
        optimizer.zero_grad(set_to_none)
        for number in order:
            models[number](_batch()).sum().backward()
        optimizer.step()

    return step, [optimizer], models


def _twins():
    return [DistributedDataParallel(_net()) for _ in range(2)]


def twins():
    return _passes_through(_twins(), (0, 1))


def twins_that_accumulate():
    return _passes_through(_twins(), (0, 0, 1, 1))


def one_model_that_accumulates():
    return _passes_through(_twins()[:1], (0, 0))


def recorded_twins_that_keep_their_gradients():
    record((models := _twins())[0])
    return _passes_through(models, (0, 1), set_to_none=False)


def _in_turn(first, second):
    """The second model learns from the first one's output, as a probe does."""
    optimizers = _adam(first), _adam(second)

    def step():
        _update((output := first(_batch())).sum(), optimizers[0])
        _update(second(output.detach()).sum(), optimizers[1])

    return step, optimizers, [first, second]


def unwrapped_probe():
    return _in_turn(DistributedDataParallel(_net()), nn.Linear(WIDTH, 3))


def recorded_unwrapped_probe():
    record(model := DistributedDataParallel(_net()))
    return _in_turn(model, nn.Linear(WIDTH, 3))


def _sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def fsdp_beside_ddp():
    return _in_turn(_sharded(_net()), DistributedDataParallel(_net(40)))


def sharded_with_a_perturbed_activation():
    optimizer = _adam(model := _sharded(nn.Linear(WIDTH, 50)))

    def step():
        _update((model(_batch()) + torch.zeros(BATCH, 50, requires_grad=True)).square().sum(), optimizer)

    return step, [optimizer], [model]


def two_sharded_models():
    return _in_turn(_sharded(_net()), _sharded(_net(40)))


def sharded_with_a_chunked_loss():
    body, head = _sharded(_net()), _sharded(nn.Linear(WIDTH, 50))
    optimizer = _adam(body, head)

    def step():
        optimizer.zero_grad()
        hidden = body(_batch()).repeat(1, 2)
        for chunk in (cut := hidden.detach().requires_grad_()).chunk(2, 1):
            head(chunk).sum().backward()
        hidden.backward(cut.grad)
        optimizer.step()

    return step, [optimizer], [body, head]


def sam():
    optimizer = _adam(model := DistributedDataParallel(_net()))

    def step():
        model(batch := _batch()).sum().backward()
        _update(model(batch).sum(), optimizer)
        optimizer.zero_grad()

    return step, [optimizer], [model]


def penalty_under_a_large_fused_optimizer():
    """With more than 30 parameters, its operator shows neither their shapes nor their number."""
    layers = (nn.Linear(WIDTH, WIDTH) for _ in range(16))
    generator, critic = nn.Linear(4, WIDTH).requires_grad_(False), DistributedDataParallel(nn.Sequential(*layers))
    encoder = DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.Adam([*critic.parameters(), *encoder.parameters()], fused=True)

    def step():
        fake = generator(encoder(_batch(4)))
        score = critic(torch.cat([real := _batch().requires_grad_(), fake])).sum()
        _update(score + torch.autograd.grad(score, real, create_graph=True)[0].square().sum(), optimizer)

    return step, [optimizer], [encoder, critic]


def assigned_gradients():
    optimizer = _adam(model := DistributedDataParallel(_net()))

    def step():
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(model(_batch()).sum(), weights), strict=True):
            weight.grad = gradient
        optimizer.step()

    return step, [optimizer], [model]


def penalty_on_real_images():
    """The critic's input gets a gradient, and has another shape than the step's first input."""
    generator, critic = DistributedDataParallel(_net(width=4)), DistributedDataParallel(_net(40))
    optimizers = _adam(generator), _adam(critic)

    def step():
        _update(generator(_batch(4)).sum(), optimizers[0])
        score = critic(real := _batch().requires_grad_()).sum()
        _update(score + torch.autograd.grad(score, real, create_graph=True)[0].square().sum(), optimizers[1])

    return step, optimizers, [generator, critic]


def optimised_input():
    optimizer = _adam(model := DistributedDataParallel(_net()))

    def step():
        inner = torch.optim.SGD([code := _batch().requires_grad_()])
        model.module(code).sum().backward(inputs=[code])
        inner.step()
        _update(model(code.detach()).sum(), optimizer)

    return step, [optimizer], [model]


def loose_temperature_and_a_logged_loss():
    model, loose = DistributedDataParallel(_net()), nn.ParameterList([torch.ones(())])
    optimizer = _adam(model, loose)

    def step():
        optimizer.zero_grad()
        (loss := (model(_batch()) * loose[0]).square().sum()).backward()
        dist.all_reduce(loss.detach())
        optimizer.step()

    return step, [optimizer], [model, loose]


#: The recorder cannot be removed again, so the jobs that use it come last.
JOBS = (
    twins,
    twins_that_accumulate,
    one_model_that_accumulates,
    unwrapped_probe,
    fsdp_beside_ddp,
    sharded_with_a_perturbed_activation,
    penalty_under_a_large_fused_optimizer,
    two_sharded_models,
    sharded_with_a_chunked_loss,
    sam,
    assigned_gradients,
    penalty_on_real_images,
    optimised_input,
    loose_temperature_and_a_logged_loss,
    recorded_twins_that_keep_their_gradients,
    recorded_unwrapped_probe,
)


def _bytes(tensors):
    return sum((one.to_local() if isinstance(one, DTensor) else one).nbytes for one in tensors)


def trace_jobs(folder):
    torch.manual_seed(dist.get_rank())
    return {job.__name__: _trace(job, folder / job.__name__) for job in JOBS}


def _trace(job, folder):
    step, optimizers, models = job()
    trace_steps(step, folder, skip=3)
    weights = [weight for model in models for weight in model.parameters()]
    states = (one for each in optimizers for state in each.state.values() for one in state.values() if one.dim())
    return {
        "parameter_bytes": _bytes(weights),
        "optimizer_bytes": _bytes(states),
        "sum": sum(one.sum().item() for one in weights if not isinstance(one, DTensor)),
    }
