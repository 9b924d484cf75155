"""Training loops that are more than one pass and one update. Each returns its step and its optimizers."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile, schedule

BATCH, WIDTH = 6, 16


def _model(hidden, dtype=torch.float32):
    net = nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))
    return DistributedDataParallel(net.to(dtype))


def _batch():
    return torch.randn(BATCH, WIDTH)


def _update(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def _gan(critic_optimizer, generator_every=1):
    generator, critic = _model(24), _model(40)
    optimizers = torch.optim.Adam(generator.parameters()), critic_optimizer(critic.parameters())

    def step(number):
        fake = generator.module(_batch()).detach().requires_grad_()
        score = critic(fake).sum()
        (slope,) = torch.autograd.grad(score, fake, create_graph=True)
        _update(score + slope.square().sum(), optimizers[1])
        if number % generator_every == 0:
            critic.requires_grad_(False)
            _update(critic.module(generator(_batch())).sum(), optimizers[0])
            critic.requires_grad_(True)

    return step, optimizers


def gan():
    return _gan(lambda parameters: torch.optim.SGD(parameters, momentum=0.9))


def gan_with_a_rare_generator():
    return _gan(torch.optim.Adam, generator_every=2)


def two_batches_a_step():
    step, optimizers = gan()
    return lambda number: [step(number) for _ in range(2)], optimizers


def adversarial_examples():
    model = _model(24)
    optimizer = torch.optim.Adam(model.parameters())

    def step(_):
        inputs = _batch()
        for _ in range(2):
            inputs = inputs.detach().requires_grad_()
            inputs = inputs + torch.autograd.grad(model.module(inputs).sum(), inputs)[0].sign()
        _update(model(inputs.detach()).sum(), optimizer)

    return step, [optimizer]


def master_weights():
    model = _model(24, torch.bfloat16)
    masters = [weight.detach().float() for weight in model.parameters()]
    optimizer = torch.optim.Adam(masters)

    def step(_):
        model(_batch().bfloat16()).sum().backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad, weight.grad = weight.grad.float(), None
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)

    return step, [optimizer]


def _after_backward(finish, is_wrapped=True):
    model = _model(24) if is_wrapped else _model(24).module
    optimizer = torch.optim.Adam(model.parameters())

    def step(_):
        optimizer.zero_grad()
        model(_batch()).sum().backward()
        finish(model, optimizer)

    return step, [optimizer]


def only_rank_0_updates():
    return _after_backward(lambda _, optimizer: dist.get_rank() or optimizer.step())


def reduced_to_rank_0():
    def finish(model, optimizer):
        for weight in model.parameters():
            dist.reduce(weight.grad, 0)
        optimizer.step()

    return _after_backward(finish, is_wrapped=False)


def penalty_on_the_weights():
    return _after_backward(lambda model, optimizer: _add(sum(w.square().sum() for w in model.parameters()), optimizer))


def second_loss_on_data():
    return _after_backward(lambda model, optimizer: _add(model.module(_batch()).sum(), optimizer))


def _add(loss, optimizer):
    loss.backward()
    optimizer.step()


SEVERAL_PASSES = (gan, gan_with_a_rare_generator, adversarial_examples, master_weights)
LOOPS = (
    *SEVERAL_PASSES,
    two_batches_a_step,
    only_rank_0_updates,
    reduced_to_rank_0,
    penalty_on_the_weights,
    second_loss_on_data,
)


def profile_all(folder):
    """Return for each loop the bytes of its optimizer state, without the counts of steps, and a sum of its weights."""
    torch.manual_seed(dist.get_rank())
    found = {}
    for loop in LOOPS:
        step, optimizers = loop()
        with profile(record_shapes=True, schedule=schedule(wait=3, warmup=1, active=4, repeat=1)) as profiler:
            for number in range(8):
                step(number)
                profiler.step()
        (folder / loop.__name__).mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / loop.__name__ / f"rank{dist.get_rank()}.pt.trace.json"))
        tensors = (tensor for each in optimizers for state in each.state.values() for tensor in state.values())
        weights = (weight for each in optimizers for weight in each.param_groups[0]["params"])
        found[loop.__name__] = sum(one.nbytes for one in tensors if one.dim()), sum(one.sum().item() for one in weights)
    return found
