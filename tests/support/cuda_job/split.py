"""The cases that split the model. ``--replicas`` adds a data axis, whose gradients ``--data`` averages."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.support.cuda_job.networks import Block, loss_of

CASES = ("tensor", "tensor_by_hand", "pipeline", "pipeline_1f1b")


class SumOverGroup(torch.autograd.Function):
    """Megatron's two operators: one sums the activations, and the other their gradients."""

    @staticmethod
    def forward(context, x, group, in_forward):
        context.group, context.in_forward = group, in_forward
        return summed(x, group) if in_forward else x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient if context.in_forward else summed(gradient, context.group), None, None


def summed(x, group):
    dist.all_reduce(x := x.contiguous().clone(), group=group)
    return x


class Split:
    def __init__(self, args):
        self.args, self.is_pipeline = args, args.case.startswith("pipeline")
        # The dimensions have no names, so only the calls tell what each group is for.
        mesh = dist.init_device_mesh(
            "cuda", (args.replicas, dist.get_world_size() // args.replicas), mesh_dim_names=("a", "b")
        )
        self.data, self.parts = mesh["a"], mesh["b"]
        self.group, self.part, self.last = self.parts.get_group(), self.parts.get_local_rank(), self.parts.size() - 1
        self.schedule = None

    def wrap(self, net):
        model = self._stage(net) if self.is_pipeline else self._split_layers(net)
        if self.args.data == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            for module in (*(one for one in model.modules() if isinstance(one, Block)), model):
                fully_shard(module, mesh=self.data)
        elif self.args.data == "ddp":
            model = DistributedDataParallel(model, process_group=self.data.get_group())
        if self.args.case == "pipeline_1f1b":
            from torch.distributed.pipelining import PipelineStage, Schedule1F1B

            device = torch.device("cuda", torch.cuda.current_device())
            x = torch.zeros(
                self.args.batch // self.args.micro_batches, self.args.length, dtype=torch.long, device=device
            )
            hidden = torch.zeros(*x.shape, self.args.width, device=device, requires_grad=True)
            logits = torch.zeros(*x.shape, self.args.vocabulary, device="meta", requires_grad=True)
            # The paper GPU moves no values, so the stages cannot tell each other their shapes.
            shapes = {
                "input_args": hidden if self.part else x,
                "output_args": logits if self.part == self.last else hidden,
            }
            stage = PipelineStage(model, self.part, self.last + 1, device, group=self.group, **shapes)
            self.schedule = Schedule1F1B(stage, self.args.micro_batches, loss_fn=loss_of)
        return model

    def _stage(self, net):
        body, head = net
        share = len(body.blocks) // self.parts.size()
        first, last = [body.embed] if self.part == 0 else [], [head] if self.part == self.last else []
        return nn.Sequential(*first, *body.blocks[self.part * share : (self.part + 1) * share], *last)

    def _split_layers(self, net):
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        width, inner = self.args.width, 4 * self.args.width // self.parts.size()
        if self.args.case == "tensor" and self.args.split_embedding:
            parallelize_module(net[0], self.parts, {"embed": RowwiseParallel(input_layouts=Replicate())})
        for block in net[0].blocks:
            if self.args.case == "tensor":
                parallelize_module(block, self.parts, {"up": ColwiseParallel(), "down": RowwiseParallel()})
                continue
            block.up, block.down = nn.Linear(width, inner, device="cuda"), nn.Linear(inner, width, device="cuda")
            block.up.register_forward_pre_hook(lambda _, given: SumOverGroup.apply(given[0], self.group, False))
            block.down.register_forward_hook(lambda _, __, out: SumOverGroup.apply(out, self.group, True))
        return net

    def average_by_hand(self, model):
        """As Megatron does, it makes the calls in a group of one rank too."""
        for parameter in model.parameters() if self.args.data == "manual" else ():
            gradient = parameter.grad.to_local() if hasattr(parameter.grad, "to_local") else parameter.grad
            dist.all_reduce(gradient, group=self.data.get_group())

    def run_pipeline(self, stage, inputs, targets):
        """All forward passes, and then all backward passes, as in GPipe."""
        if self.schedule:
            self.schedule.step(*[inputs] * (self.part == 0), target=targets if self.part == self.last else None)
            return
        args, rank, passes = self.args, dist.get_rank(), []
        for x, y in zip(inputs.chunk(args.micro_batches), targets.chunk(args.micro_batches), strict=True):
            if self.part:
                dist.recv(x := torch.empty(*x.shape, args.width, device="cuda"), rank - 1, self.group)
                x.requires_grad_()
            with stage.no_sync() if args.data == "ddp" else contextlib.nullcontext():
                passes.append((x, out := loss_of(stage(x), y) if self.part == self.last else stage(x)))
            if self.part < self.last:
                dist.send(out.detach(), rank + 1, self.group)
        for number, (x, out) in enumerate(passes, 1):
            if self.part < self.last:
                dist.recv(gradient := torch.empty_like(out), rank + 1, self.group)
            if args.data == "ddp" and number == len(passes):
                stage.reducer.prepare_for_backward([])  # As torch's own schedules do.
            out.backward(None if self.part == self.last else gradient)
            if self.part:
                dist.send(x.grad, rank - 1, self.group)
