"""Ways of averaging gradients by hand, right and wrong. Each takes the parameters between ``backward`` and ``step``."""

import time

import torch
import torch.distributed as dist
from torch import nn

from tests.support.ddp_jobs import trace_steps

BATCH = 100
#: Long enough for the other rank to finish its update.
LATE_S = 0.2
_pending = []


def _summed(tensor):
    dist.all_reduce(tensor)
    return tensor


def quotient_assigned(parameters):
    for one in parameters:
        one.grad = _summed(one.grad / 2)


def quotient_dropped(parameters):
    for one in parameters:
        _summed(one.grad / 2)


def half_copied_back(parameters):
    for one in parameters:
        one.grad.copy_(_summed(one.grad.half()))


def half_dropped(parameters):
    for one in parameters:
        _summed(one.grad.half())


def flat_copied_back(parameters):
    flat, start = _summed(torch.cat([one.grad.flatten() for one in parameters])), 0
    for one in parameters:
        one.grad.copy_(flat[start : (start := start + one.numel())].view_as(one))


def squares_logged(parameters):
    for one in parameters:
        squares = one.grad.square()
        squares.sum()
        _summed(one.grad)


def unawaited(parameters):
    time.sleep(LATE_S * dist.get_rank())
    _pending.extend(dist.all_reduce(one.grad, async_op=True) for one in parameters)


def awaited_in_a_hook(parameters):
    _pending.extend(dist.all_reduce(one.grad, async_op=True) for one in parameters)


def _wait_and_scale(parameters):
    for one in parameters:
        _pending.pop(0).wait()
        one.grad.div_(2)


def _wait():
    while _pending:
        _pending.pop().wait()


def all_in_one_list(parameters):
    dist.all_reduce_coalesced([one.grad for one in (parameters[2], *parameters[:2], parameters[3])])


def loss_in_place_of_bias(parameters):
    for one in parameters[:-1]:
        _summed(one.grad)
    _summed(torch.zeros(()))


def only_metrics(_):
    _summed(torch.zeros(2))


def largest_gathered(parameters):
    """Top-k compression."""
    for one in parameters:
        places = one.grad.flatten().abs().topk(1 + one.numel() // 4).indices
        sent = one.grad.flatten()[places]
        one.grad = torch.zeros(one.numel()).index_add_(0, _gathered(places), _gathered(sent)).view_as(one)


def only_labels_gathered(_):
    _gathered(torch.zeros(BATCH))


def _gathered(tensor):
    pieces = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, tensor)
    return torch.cat(pieces)


def trace_ways(folder, ways):
    """``ways`` are pairs of a function and whether to profile memory. Return the sum of the weights after each."""
    return [_trace(folder / str(number), *way) for number, way in enumerate(ways)]


def _trace(folder, average, memory):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 1))
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    if average is awaited_in_a_hook:
        optimizer.register_step_pre_hook(lambda *_: _wait_and_scale(net.parameters()))
    torch.manual_seed(1 + dist.get_rank())

    def step():
        optimizer.zero_grad()
        net(torch.randn(BATCH, 16)).square().mean().backward()
        average(list(net.parameters()))
        optimizer.step()
        _wait()

    trace_steps(step, folder, skip=1, active=1, memory=memory)
    return sum(one.sum().item() for one in net.parameters())
