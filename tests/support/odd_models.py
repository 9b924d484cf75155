"""Models that are no plain stack of equal layers, and a loop that takes the planner's lines as a user would."""

import contextlib
import time
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import record
from tests.support.fit_jobs import SETTLED_STEP, WATCHDOG_S

BATCH, LENGTH, WIDTH, VOCABULARY = 16, 256, 512, 8000


class TwoTowers(nn.Module):
    """An encoder and a decoder, with a float32 table of positions."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.body = nn.Transformer(WIDTH, 8, 3, 3, batch_first=True)
        self.register_buffer("positions", torch.zeros(LENGTH, WIDTH))

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions
        return self.head(self.body(x, x))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, 4 * WIDTH)

    def forward(self, x):
        return functional.linear(x, self.layer.weight, self.layer.bias)


class Scaled(nn.Module):
    """It has a scalar parameter, and a layer that is never called."""

    def __init__(self):
        super().__init__()
        self.embed, self.inner = nn.Embedding(VOCABULARY, WIDTH), Functional()
        self.head, self.scale = nn.Linear(4 * WIDTH, VOCABULARY), nn.Parameter(torch.tensor(1.0))

    def forward(self, tokens):
        return self.head(self.inner(self.embed(tokens)).relu() * self.scale)


class HalfBiased(nn.Module):
    """Half of its bias is a buffer, as in BEiT."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(2 * WIDTH, VOCABULARY)
        self.weight, self.bias = nn.Parameter(torch.zeros(2 * WIDTH, WIDTH)), nn.Parameter(torch.zeros(WIDTH))
        self.register_buffer("zeros", torch.zeros(WIDTH))

    def forward(self, tokens):
        return self.head(functional.linear(self.embed(tokens), self.weight, torch.cat([self.bias, self.zeros])))


class Adapted(nn.Module):
    """Its layers are dictionaries that nothing calls. Each half of one is frozen, but for two adapters of one size."""

    class Half(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(WIDTH, 32 * WIDTH), nn.Linear(32 * WIDTH, WIDTH)
            self.requires_grad_(False)
            self.first, self.second = (nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)) for _ in range(2))

        def forward(self, x):
            return self.down(self.up(x + self.first(x)).relu()) + self.second(x)

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH).requires_grad_(False)
        self.layers = nn.ModuleList(nn.ModuleDict({"early": self.Half(), "late": self.Half()}) for _ in range(4))

    def forward(self, tokens):
        x = self.embed(tokens[:, :64])
        for layer in self.layers:
            for half in layer.values():
                x = x + half(x)
        return x


class UNet(nn.Module):
    """Its layers all differ, and it pools, upsamples and concatenates between them."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 128)
        self.down = nn.ModuleList([self._layer(128, 256), self._layer(256, 512), self._layer(512, 1024)])
        self.up = nn.ModuleList([self._layer(1024 + 512, 512), self._layer(512 + 256, 256)])

    @staticmethod
    def _layer(inputs, outputs):
        first, second = nn.Conv1d(inputs, outputs, 1), nn.Conv1d(outputs, outputs, 1)
        parts = nn.Sequential(first, nn.GroupNorm(8, outputs), nn.GELU(), second, nn.GroupNorm(8, outputs), nn.GELU())
        return nn.Sequential(OrderedDict(parts=parts))

    def forward(self, tokens):
        skips = [self.down[0](self.embed(tokens.repeat(1, 16)).transpose(1, 2))]
        for layer in self.down[1:]:
            skips.append(layer(functional.max_pool1d(skips[-1], 2)))
        x = skips.pop()
        for layer in self.up:
            x = layer(torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return x.mean(2)


class Whisper(nn.Module):
    """Its decoder keeps a cache, even in training."""

    def __init__(self):
        import transformers

        super().__init__()
        self.net = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig())

    def forward(self, tokens):
        features = torch.zeros(BATCH, 80, 3000, device="cuda", dtype=self.net.model.encoder.conv1.weight.dtype)
        return self.net(features, decoder_input_ids=tokens[:, :64]).logits


class T5(nn.Module):
    """Its norms cast their result only if the weights have 16 bits, so a trace in float32 does not show that."""

    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.T5Config(num_layers=3, vocab_size=VOCABULARY, use_cache=False)
        self.net = transformers.T5ForConditionalGeneration(config)

    def forward(self, tokens):
        return self.net(tokens, decoder_input_ids=tokens[:, :128]).logits


class Gemma(nn.Module):
    """Its attention is not fused, and casts the result of its softmax."""

    def __init__(self):
        import transformers.masking_utils

        super().__init__()
        transformers.masking_utils.find_packed_sequence_indices = lambda _: None  # It would read unset values.
        sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "vocab_size": VOCABULARY}
        config = transformers.Gemma2Config(**sizes, num_hidden_layers=4, head_dim=96, use_cache=False)
        self.net = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    def forward(self, tokens):
        return self.net(tokens).logits


def _build(name):
    if name in globals():
        return globals()[name](), torch.zeros(BATCH, LENGTH, dtype=torch.long)
    import torchvision

    return torchvision.models.get_model(name), torch.zeros(BATCH, 3, 224, 224)


def peak_bytes(name, lines, folder=None, recorded=False):
    """``name`` is a class of this module or a model of torchvision."""
    torch.cuda.set_device(dist.get_rank())
    model, batch = (one.cuda() for one in _build(name))
    exec(lines, {"model": model})
    model = model if "fully_shard" in lines else DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    if recorded:
        record(model, optimizer)

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled="Remove `torch.autocast`" not in lines):
            logits = model(batch.clone()).flatten(0, -2)
            loss = functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long, device="cuda"))
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(SETTLED_STEP):
        torch.cuda.synchronize()
        time.sleep(WATCHDOG_S)
        step()
    torch.cuda.reset_peak_memory_stats()
    profiler = folder and torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1),
        record_shapes=True,
        profile_memory=True,
        on_trace_ready=torch.profiler.tensorboard_trace_handler(folder, f"rank{dist.get_rank()}"),
    )
    with profiler or contextlib.nullcontext():
        for _ in range(3 if profiler else 1):
            step()
            if profiler:
                profiler.step()
    return torch.cuda.max_memory_allocated()
