"""The jobs' models and batches, made on the current device."""

import itertools

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

HEAD_WIDTH = 64
ADAPTER_WIDTH = 16
IMAGE_SHAPE = (3, 224, 224)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.adapter = None

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        x = x + self.down(functional.gelu(self.up(self.norm2(x))))
        return x if self.adapter is None else x + self.adapter(x)


class Body(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.case, self.skips_last = args.case, False
        self.embed = nn.Embedding(args.vocabulary, args.width)
        self.blocks = nn.ModuleList(Block(args.width) for _ in range(args.layers))
        self.register_buffer("positions", torch.zeros(args.length, args.width))

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.case == "lora":
            x.requires_grad_()
        x = x + self.positions
        for block in self.blocks[:-1] if self.skips_last else self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.case in ("recompute", "lora") else block(x)
            if self.case == "item":
                x.detach().mean().item()
        return x


def gpt(args):
    net = nn.Sequential(Body(args), nn.Linear(args.width, args.vocabulary, bias=False))
    if args.case == "lora":
        net.requires_grad_(False)
        widths = [args.width, *[ADAPTER_WIDTH] * 3, args.width]
        for block in net[0].blocks:
            block.adapter = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    return net


def convnet(args):
    widths = [IMAGE_SHAPE[0], *[64] * args.layers]
    layers = (
        nn.Sequential(nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in itertools.pairwise(widths)
    )
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], args.vocabulary))


def resnet(args):
    import torchvision

    return torchvision.models.resnet50(num_classes=args.vocabulary)


NETS = {"gpt": gpt, "convnet": convnet, "resnet": resnet}


def make_critic(args):
    return nn.Sequential(nn.Linear(args.vocabulary, 256), nn.GELU(), nn.Linear(256, 1))


def make_batch(args):
    """Return the inputs and the targets."""
    if args.net == "gpt":
        tokens = torch.zeros(args.batch, args.length, dtype=torch.long)
        return tokens, tokens.clone()
    return torch.randn(args.batch, *IMAGE_SHAPE), torch.zeros(args.batch, dtype=torch.long)


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, -2), targets.flatten())
