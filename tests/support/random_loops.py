"""Seeded random training loops, right and wrong, with the ranks' real weights as the answer."""

import contextlib
import random
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, powerSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.recorder import record
from tests.support.ddp_jobs import trace_steps
from tests.support.gloo import run_ranks

WIDTH = 24
OPTIMIZERS = {
    "sgd": lambda parameters, lr: torch.optim.SGD(parameters, lr),
    "momentum": lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=0.01),
    "adamw": torch.optim.AdamW,
    "foreach": lambda parameters, lr: torch.optim.AdamW(parameters, lr, foreach=True),
    "fused": lambda parameters, lr: torch.optim.Adam(parameters, lr, fused=True),
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
    "zero": lambda parameters, lr: ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=lr),
}
HOOKS = {
    "allreduce": lambda: (None, default_hooks.allreduce_hook),
    "fp16": lambda: (None, default_hooks.fp16_compress_hook),
    "powersgd": lambda: (powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook),
    "noop": lambda: (None, debugging_hooks.noop_hook),
}
#: Never drawn, since its weights differ on purpose.
LOCAL_SGD = {"local_sgd": lambda: (PostLocalSGDState(None, None, 0, False), post_localSGD_hook)}


def draw_loop(seed):
    rng = random.Random(seed)

    def pick(usual, *others, chance=0.3):
        return rng.choice(others) if rng.random() < chance else usual

    wrapping = pick("whole", "each", "each", "body", "none", "none", chance=0.5)
    passes = [pick("sync", "no_sync", "no_sync", "bypass", chance=0.6) for _ in range(pick(0, 1, 2, 3, chance=0.4))]
    loop = {
        "seed": seed,
        "wrapping": wrapping,
        "passes": [*passes, pick("sync", "no_sync", "bypass", "bypass_head", chance=0.15)],
        "by_hand": pick(None, "each", "flat", "hooks", "all_but_one", "too_soon", chance=0.85),
        "head": pick("trained", "frozen", "unfrozen_late", "not_optimized", "ignored"),
        "hook": pick(None, *HOOKS, chance=0.25),
        "optimizer": rng.choice(list(OPTIMIZERS)),
        "checkpoint": pick(None, True, False, chance=0.2),
        "cap": rng.choice([None, 0.002, 0.01]),
    }
    chances = {"moved": 0.05, "views": 0.3, "unused": 0.15, "keeps_gradients": 0.3, "input_gradient": 0.15}
    chances |= {"clips": 0.3, "scales": 0.15, "metric": 0.3, "two_optimizers": 0.15, "shapeless": 0.1, "recorded": 0.3}
    loop |= {name: rng.random() < chance for name, chance in chances.items()}
    loop |= {"deep": False, "adapters": False}
    # Only the weights show these, so a plain trace is not asked to.
    loop["unlike"] = pick(None, "start", "rate", "steps", chance=0.2 * loop["recorded"])
    if (loop["unlike"], loop["optimizer"]) == ("steps", "zero"):
        loop["unlike"] = None  # Its update has collectives, so the job would hang.
    if loop["checkpoint"]:
        loop["unused"] = False  # Torch refuses the pair.
    if loop["hook"] == "powersgd":
        loop |= {"cap": None, "wrapping": "whole", "unused": False}  # On gloo its callbacks cross any other call.
    return loop


def draw_gpu_loop(seed):
    """The paper GPU computes no values, so these have no fingerprints, no scaler and no PowerSGD."""
    rng, loop = random.Random(-seed), draw_loop(seed)
    loop |= {"deep": rng.random() < 0.8, "adapters": rng.random() < 0.3}
    loop |= {"recorded": False, "unlike": None, "scales": False}
    return loop | {"hook": None} if loop["hook"] == "powersgd" else loop


def healthy_loop(seed, **changes):
    usual = {"seed": seed, "wrapping": "whole", "passes": ["sync"], "head": "trained", "optimizer": "adamw"}
    return dict.fromkeys(draw_loop(seed)) | dict.fromkeys(["views", "unused", "scales"], False) | usual | changes


class Body(nn.Module):
    def __init__(self, rng, loop):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, width), nn.Tanh(), nn.Linear(width, WIDTH), nn.LayerNorm(WIDTH))
            for width in rng.choices([WIDTH, WIDTH, 40, 100], k=rng.randint(2, 4) + 9 * bool(loop["deep"]))
        )
        self.spare = nn.Linear(WIDTH, WIDTH) if loop["unused"] else None
        self.reentrant = loop["checkpoint"]
        self.embedding = nn.Embedding(50, WIDTH).requires_grad_(False) if loop["adapters"] else None
        for layer in self.layers if loop["adapters"] else ():
            layer[0].requires_grad_(False)

    def forward(self, values):
        if self.embedding:
            values = self.embedding(values).requires_grad_()
        for index, layer in enumerate(self.layers):
            checkpointed = index and self.reentrant is not None
            values = checkpoint(layer, values, use_reentrant=self.reentrant) if checkpointed else layer(values)
        return values


class Job:
    def __init__(self, loop):
        rng, self.loop = random.Random(loop["seed"]), loop
        torch.manual_seed(0)
        self.body, self.head = Body(rng, loop), nn.Linear(WIDTH, rng.choice([WIDTH, 7]))
        self.net = nn.Sequential(self.body, self.head)
        self.head.requires_grad_(loop["head"] not in ("frozen", "unfrozen_late"))
        self.wrappers, self.steps = [], 0
        whole = self._wrap(self.net, "1.") if loop["wrapping"] == "whole" else None
        self.front = whole or (self.body if loop["wrapping"] == "none" else self._wrap(self.body))
        wraps_head = loop["wrapping"] == "each" and self.head.weight.requires_grad
        self.back = nn.Identity() if whole else self._wrap(self.head) if wraps_head else self.head
        self.head.requires_grad_(loop["head"] != "frozen")
        if loop["moved"]:
            self.net.double().float()
        unwrapped = {"none": self.net, "body": self.head}.get(loop["wrapping"])
        self.by_hand = [one for one in unwrapped.parameters() if one.requires_grad] if unwrapped else []
        for parameter in self.by_hand if loop["by_hand"] == "hooks" else ():
            parameter.register_post_accumulate_grad_hook(_average_gradient)
        torch.manual_seed(0 if loop["unlike"] == "nothing" else 1 + dist.get_rank())
        if loop["unlike"] == "start":
            nn.init.normal_(self.body.layers[0][0].bias)
        owner = self.body if loop["head"] == "not_optimized" else self.net
        self.trained = [one for one in owner.parameters() if one.requires_grad]
        groups = [self.trained[:4], self.trained[4:]] if loop["two_optimizers"] else [self.trained]
        rate = 0.01 * (1 + dist.get_rank() * (loop["unlike"] == "rate"))
        self.optimizers = [OPTIMIZERS[loop["optimizer"]](group, rate) for group in groups]
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=loop["scales"])

    def _wrap(self, module, head_prefix=None):
        loop = self.loop
        if head_prefix and loop["head"] == "ignored":
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, [f"{head_prefix}weight"])
        wrapper = DistributedDataParallel(
            module,
            bucket_cap_mb=loop["cap"],
            gradient_as_bucket_view=loop["views"],
            find_unused_parameters=loop["unused"],
        )
        if loop["hook"]:
            wrapper.register_comm_hook(*(HOOKS | LOCAL_SGD)[loop["hook"]]())
        if loop["recorded"]:
            record(wrapper)
        self.wrappers.append(wrapper)
        return wrapper

    def step(self):
        loop = self.loop
        for number, kind in enumerate(loop["passes"]):
            loss = self._run_pass(kind)
            if number == (0 if loop["by_hand"] == "too_soon" else len(loop["passes"]) - 1):
                self._average_by_hand()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if loop["clips"]:
            nn.utils.clip_grad_norm_(self.trained, 1000.0)
        self.steps += 1
        for optimizer in self.optimizers if loop["unlike"] != "steps" or self.steps != dist.get_rank() else ():
            self.scaler.step(optimizer)
        self.scaler.update()
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none=not loop["keeps_gradients"])
        if loop["metric"]:
            dist.all_reduce(loss.detach())

    def _run_pass(self, kind):
        front = getattr(self.front, "module", self.front) if kind == "bypass" else self.front
        back = getattr(self.back, "module", self.back) if kind.startswith("bypass") else self.back
        with contextlib.ExitStack() as quiet:
            for wrapper in self.wrappers if kind == "no_sync" else ():
                quiet.enter_context(wrapper.no_sync())
            if self.loop["adapters"]:
                output = back(front(torch.randint(50, (5, 9))))
            else:
                output = back(front(torch.randn(5, WIDTH, requires_grad=self.loop["input_gradient"])))
            loss = (output - torch.randn_like(output)).square().mean()
            self.scaler.scale(loss).backward()
        return loss

    def _average_by_hand(self):
        how, gradients = self.loop["by_hand"], [one.grad for one in self.by_hand if one.grad is not None]
        if how == "flat" and gradients:
            flat = _average(torch.cat([gradient.flatten() for gradient in gradients]))
            for gradient, piece in zip(gradients, flat.split([one.numel() for one in gradients]), strict=True):
                gradient.copy_(piece.view_as(gradient))
        elif how in ("each", "all_but_one", "too_soon"):
            for gradient in gradients[how == "all_but_one" :]:
                _average(gradient)

    def differing(self):
        """The names and bytes of the parameters that are not the same on all ranks."""
        own = {name: one.detach() for name, one in self.net.named_parameters()}
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        unlike = [name for name in own if any(not torch.equal(own[name], other[name]) for other in everyone)]
        return {name: own[name].nbytes for name in unlike}


def _average(tensor):
    dist.all_reduce(tensor)
    return tensor.div_(dist.get_world_size())


def _average_gradient(parameter):
    _average(parameter.grad)


def _run_loops(loops, folder):
    answers = []
    for loop in loops:
        job = Job(loop)
        if loop["recorded"] and not job.wrappers:
            record(job.net)
        trace_steps(job.step, Path(folder, str(loop["seed"])), skip=3, active=2, shapes=not loop["shapeless"])
        answers.append(job.differing())
    return answers


def judge_loops(loops, folder, world_size=2):
    """Run the loops. Return, for each, the loop, our ``Sync``, and the parameters that really differ."""
    # A recorder stays in its process, so each recorded loop gets ranks of its own.
    batches = [[one for one in loops if not one["recorded"]], *([one] for one in loops if one["recorded"])]
    differing = {}
    for batch in filter(None, batches):
        answers = run_ranks(_run_loops, world_size, batch, folder, timeout_s=3600)[0]
        differing |= {loop["seed"]: answer for loop, answer in zip(batch, answers, strict=True)}
    return [(loop, sync_of(Path(folder, str(loop["seed"]))), differing[loop["seed"]]) for loop in loops]


def _trace_on_gpu(loops, folder):
    torch.cuda.set_device(dist.get_rank())
    torch.set_default_device("cuda")
    for loop in loops:
        trace_steps(Job(loop).step, Path(folder, str(loop["seed"])), skip=3, active=2, shapes=not loop["shapeless"])


def _differing_on_cpu(loops):
    answers = []
    for job in map(Job, loops):
        for _ in range(5):
            job.step()
        answers.append(job.differing())
    return answers


def judge_gpu_loops(loops, folder, world_size=2):
    """As ``judge_loops``, with traces from the paper GPU. The same loops on the CPU tell which weights differ."""
    run_ranks(_trace_on_gpu, world_size, loops, folder, gpus={"cards": world_size}, backend="nccl", timeout_s=3600)
    answers = run_ranks(_differing_on_cpu, world_size, loops, timeout_s=3600)[0]
    return [(loop, sync_of(Path(folder, str(loop["seed"]))), own) for loop, own in zip(loops, answers, strict=True)]


def misjudged_under_zero(results, world_size=2):
    """ZeRO's weights are always equal, so its twin with a plain optimizer tells whether gradients are lost."""
    judged = [(loop, sync) for loop, sync, _ in results if loop["optimizer"] == "zero" and sync.status == "synced"]
    twins = [loop | {"optimizer": "adamw", "recorded": False, "unlike": None} for loop, _ in judged]
    answers = run_ranks(_differing_on_cpu, world_size, twins, timeout_s=3600)[0]
    pairs = zip(judged, answers, strict=True)
    return [loop for (loop, sync), lost in pairs if bool(sync.cause) != (len(lost) > len(sync.ignored))]


def sync_of(folder):
    return load_run(str(folder), LoadOptions(use_cache=False, jobs=1)).report.sync


def is_wrong(sync, differing):
    """A parameter that DDP was told to ignore differs on purpose, and ``sync`` must then list it."""
    unexplained = len(differing) > len(sync.ignored)
    return (sync.status == "synced" and unexplained) or (sync.status == "diverging" and not differing)
