"""One rank's training step, and what torch says that the rank holds."""

import contextlib
import copy
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.support.cuda_job import split
from tests.support.cuda_job.networks import NETS, loss_of, make_batch, make_critic
from tests.support.cuda_job.parallel import make_optimizer, step_from_hook, wrap

WITHOUT_AUTOCAST = ("fsdp1", "fsdp2", "offload", "hsdp")


class Training:
    def __init__(self, args):
        self.args, self.case = args, args.case
        self.is_last_rank = dist.get_rank() == dist.get_world_size() - 1
        with torch.device("cuda"):
            net = NETS[args.net](args)
            self.inputs, self.targets = make_batch(args)
            self.critic = DistributedDataParallel(make_critic(args)) if self.case == "gan" else None
        self.average = copy.deepcopy(net).requires_grad_(False) if self.case == "ema" else None
        self.split = split.Split(args) if self.case in split.CASES else None
        self.model = self.split.wrap(net) if self.split else wrap(args, net)
        if self.case == "step_in_backward":
            self.optimizers = [step_from_hook(parameter) for parameter in self.model.parameters()]
        else:
            self.optimizers = [make_optimizer(self.case, self.model)]
        if self.critic:
            self.optimizers.append(torch.optim.Adam(self.critic.parameters()))
        self.scaler = torch.amp.GradScaler(enabled=self.case == "scaler")
        self.passes = 4 if self.case == "accumulate" else 1
        self.leaked = []

    def load_batch(self, step):
        offset = self.split.data.get_local_rank() if self.split else dist.get_rank()
        self.inputs.fill_((step * 64 + offset) % self.args.vocabulary)

    def step(self):
        if self.split and self.split.is_pipeline:
            self.split.run_pipeline(self.model, self.inputs, self.targets)
        else:
            for number in range(self.passes):
                with self.model.no_sync() if number < self.passes - 1 else contextlib.nullcontext():
                    self._one_pass()
        if self.split:
            self.split.average_by_hand(self.model)
        if self.case != "step_in_backward":
            self._update()

    def _one_pass(self):
        dtype = torch.float16 if self.case == "scaler" else torch.bfloat16
        with torch.autocast("cuda", dtype, enabled=not self.args.float32 and self.case not in WITHOUT_AUTOCAST):
            logits = self.model(self.inputs)
            loss = loss_of(logits, self.targets)
            if self.critic:
                self.critic(logits.detach()).mean().backward()
                self.optimizers[1].step()
                self.optimizers[1].zero_grad()
                loss = loss - self.critic(logits).mean()
        self.scaler.scale(loss).backward()
        if self.case == "leak":
            self.leaked.append(logits.detach())

    def _update(self):
        if self.case in ("healthy", "scaler"):
            self.scaler.unscale_(self.optimizers[0])
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizers[0])
        self.scaler.update()
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        if self.average:
            weights = [parameter.detach() for parameter in self.model.parameters()]
            torch._foreach_lerp_(list(self.average.parameters()), weights, 0.01)

    def fatal_step(self):
        if self.case == "lone_eval":
            if dist.get_rank() == 0:
                with torch.no_grad():
                    self.model(self.inputs).sum().item()
            dist.barrier()
        elif self.case == "lone_metric" and dist.get_rank() == 0:
            dist.all_reduce(torch.zeros(1, device="cuda"))
        elif self.case == "unused":
            self.model.module[0].skips_last = True
        elif self.case == "stuck_input" and self.is_last_rank:
            time.sleep(3600)
        elif self.case == "crash" and self.is_last_rank:
            raise KeyError("label")
        elif self.case == "skipped_batch" and self.is_last_rank:
            self.model(self.inputs)
            return
        self.step()

    def truth(self):
        modules = nn.ModuleList([self.model, self.critic] if self.critic else [self.model])
        states = [state for each in self.optimizers for state in getattr(each, "optim", each).state.values()]
        replicas = self.args.replicas if self.split else dist.get_world_size()
        truth = {
            "case": self.case,
            "device": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "samples_per_step": self.args.batch * self.passes * replicas,
            "parameter_bytes": bytes_on_gpu(modules.parameters()),
            "trained_bytes": bytes_on_gpu(each for each in modules.parameters() if each.requires_grad),
            "optimizer_bytes": bytes_on_gpu(value for state in states for value in state.values() if value.dim()),
            # A fused optimizer also keeps a count of steps for each parameter on the GPU.
            "step_count_bytes": bytes_on_gpu(state["step"] for state in states),
            "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
            "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
            "contexts": [gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)],
        }
        # Last, because it allocates a copy of each bucket.
        wrappers = [module for module in modules.modules() if isinstance(module, DistributedDataParallel)]
        buckets = [bucket for wrapper in wrappers for bucket in wrapper.reducer._get_zeros_like_grad_buckets()]
        return truth | {"reducer_bucket_bytes": [bucket.buffer().nbytes for bucket in buckets]}


def bytes_on_gpu(tensors):
    local = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    return sum(tensor.nbytes for tensor in local if tensor.is_cuda)
