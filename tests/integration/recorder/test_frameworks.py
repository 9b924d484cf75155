"""Jobs that other people's code drives: `transformers` models and Trainer, and Lightning."""

import collections
import gc
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin import load
from ddp_buckets_plugin.recorder import predict
from tests.support.ddp_jobs import reducer_buckets
from tests.support.framework_advice import follow_the_advice
from tests.support.gloo import run_ranks
from tests.support.launching import launch_here
from tests.support.layouts import reported

DEMO = Path(__file__).parents[3] / "demo"


def framework_runs(framework, folder):
    """One process does them all, as importing a framework takes longer than they do. The recorder comes last."""
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0", HF_HUB_OFFLINE="1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.chdir(folder)
    script = DEMO / f"train_with_{framework}.py"
    sys.path.insert(0, str(DEMO))
    wrappers, construct = [], DistributedDataParallel.__init__
    DistributedDataParallel.__init__ = lambda ddp, *a, **k: wrappers.append(ddp) or construct(ddp, *a, **k)
    buckets = {}
    for name, flags in (("plain", []), ("recorded", ["--record"]), ("launched", None)):
        if flags is None:
            # Wrappers that were kept alive would be in the later jobs' records too.
            kept, wrappers = wrappers, collections.deque(maxlen=0)
            buckets["advised"] = follow_the_advice(framework, folder.parent / "advice")
            wrappers = kept
            del torch.optim.AdamW.step  # As in a new process, where no optimizer was made before the launcher starts.
            # Each rank is its own launcher here, so they could not agree on a shortened window.
            assert launch_here(folder, ["--logdir", name, "--budget-mib", "16384", str(script)])[0] is None
        else:
            sys.argv[:] = [str(script), "--logdir", name, *flags]
            runpy.run_path(str(script), run_name="__main__")
        buckets[name] = reducer_buckets(wrappers.pop())
        gc.collect()
    return buckets


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
@pytest.mark.thorough
def test_a_frameworks_trainer_gives_the_reducers_buckets_and_code_that_runs_under_it(framework, tmp_path):
    (folder := tmp_path / "demo").mkdir()
    real, _ = run_ranks(framework_runs, 2, framework, folder)
    runs = {run.name: run for run in load(folder).runs}
    # Of the plain traces, only those from Lightning's profiler name their framework.
    named = {run.settings["framework"].value for run in runs.values() if framework == "lightning" or run.sync.proven}
    assert {real["advised"], *named} == {{"lightning": "lightning.pytorch"}.get(framework, framework)}
    assert len(real["plain"]) >= 3
    assert [bucket.bytes for bucket in runs["plain"].buckets.observed] == [size for size, _ in real["plain"]]
    assert [(run.sync.status, run.sync.proven) for _, run in sorted(runs.items())] == [
        ("synced", name != "plain") for name in sorted(runs)
    ]
    batch_size = {"transformers": 4, "lightning": 16}[framework]
    assert {run.summary.samples_per_step for run in runs.values()} == {2 * 2 * batch_size}
    for name in ("recorded", "launched"):
        assert reported(runs[name].buckets.observed) == reported(runs[name].buckets.predicted) == real[name]
        assert [rank.memory.optimizer_bytes > 0 for rank in runs[name].ranks] == [True, True]


def public_architectures():
    import transformers as hf

    tokens = torch.randint(100, (2, 8))
    text = {"input_ids": tokens, "labels": tokens}
    shape = {"vocab_size": 1000, "hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    t5 = hf.T5Config(vocab_size=1000, d_model=128, d_ff=256, num_layers=2, num_heads=2, decoder_start_token_id=0)
    layouts = []
    for model, options in (
        (hf.GPT2LMHeadModel(hf.GPT2Config(**shape)), {}),
        (hf.LlamaForCausalLM(hf.LlamaConfig(**shape, intermediate_size=256)), {"bucket_cap_mb": 0.3}),
        (hf.BertForMaskedLM(hf.BertConfig(**shape, intermediate_size=256)), {"bucket_cap_mb": 0.2}),
        (hf.T5ForConditionalGeneration(t5), {"bucket_cap_mb": 0.5}),
    ):
        predicted = reported(predict(model, text, **options))
        with torch.device("meta"):
            weightless = type(model)(model.config)
        on_meta = reported(predict(weightless, text, **options))
        ddp = DistributedDataParallel(model, **options)
        for _ in range(2):
            ddp(**text).loss.backward()
        layouts.append((predicted, on_meta, reducer_buckets(ddp)))
    with torch.device("meta"):
        llama_7b = hf.LlamaForCausalLM(hf.LlamaConfig()).bfloat16()
    return layouts, predict(llama_7b, text)


def test_predict_equals_real_ddp_on_public_architectures_and_plans_7b_parameters_on_the_meta_device():
    ((layouts, llama_7b),) = run_ranks(public_architectures, 1)
    for predicted, on_meta, real in layouts:
        assert len(real) > 1
        assert predicted == on_meta == real
    # Each of the 7 matrices of the 32 layers, and the embedding and the head, is over the cap alone.
    assert (len(llama_7b), sum(bucket.bytes for bucket in llama_7b)) == (7 * 32 + 2, 2 * 6_738_415_616)
