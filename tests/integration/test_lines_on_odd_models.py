"""The lines for other settings run on models of other builds, and give no higher a peak than was planned."""

import pytest

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.reasons import Reason
from tests.support import odd_models, paper_gpu
from tests.support.gloo import run_ranks
from tests.support.planning import plan_of

pytestmark = paper_gpu.needs_paper_gpu

FSDP2, CHECKPOINTING = {"strategy": "fsdp2"}, {"checkpointing": True}


def peak_bytes(*args):
    gpus = {"cards": 2, "mib": 40960, "slowdown": 0.01}
    return max(run_ranks(odd_models.peak_bytes, 2, *args, gpus=gpus, backend="nccl"))


@pytest.mark.parametrize(
    ("name", "what_if", "most_ratio"),
    [
        ("TwoTowers", FSDP2 | CHECKPOINTING, 1.05),
        ("Scaled", FSDP2, 1.05),
        pytest.param("HalfBiased", FSDP2, 1.05, marks=pytest.mark.thorough),
        pytest.param("Whisper", CHECKPOINTING, 1.05, marks=pytest.mark.thorough),
        pytest.param("T5", FSDP2, 1.2, marks=pytest.mark.thorough),
        pytest.param("densenet121", {"autocast": False}, 1.05, marks=pytest.mark.thorough),
        pytest.param("Gemma", FSDP2, 1.05, marks=pytest.mark.thorough),
        pytest.param("swin_t", FSDP2, 1.05, marks=pytest.mark.thorough),
    ],
)
def test_the_lines_run_and_free_what_was_planned(tmp_path, name, what_if, most_ratio):
    peak_bytes(name, "", str(tmp_path))

    plan = plan_of(load_run(str(tmp_path), LoadOptions(jobs=1, use_cache=False)), **what_if)

    assert 0.95 < plan.fit.peak_bytes / peak_bytes(name, plan.code) < most_ratio


@pytest.mark.parametrize(
    ("name", "what_if"),
    [
        ("UNet", CHECKPOINTING),
        ("Adapted", FSDP2 | CHECKPOINTING),
        *(
            pytest.param(name, what_if, marks=pytest.mark.thorough)
            for name in ("Whisper", "T5", "swin_v2_t", "efficientnet_b0", "mobilenet_v2", "densenet121")
            for what_if in (CHECKPOINTING, FSDP2)
        ),
    ],
)
def test_a_record_gives_the_layers_of_a_model_whose_blocks_differ(tmp_path, name, what_if):
    peak_bytes(name, "", str(tmp_path), True)

    plan = plan_of(load_run(str(tmp_path), LoadOptions(jobs=1, use_cache=False)), **what_if)

    assert "named_modules" in plan.code
    assert plan.fit.peak_bytes == pytest.approx(peak_bytes(name, plan.code), rel=0.05)


@pytest.mark.thorough
def test_a_flat_list_of_operators_has_no_layer_to_checkpoint(tmp_path):
    peak_bytes("vgg11", "", str(tmp_path), True)

    plan = plan_of(load_run(str(tmp_path), LoadOptions(jobs=1, use_cache=False)), **CHECKPOINTING)

    assert plan.unknown["memory_change_bytes"] == Reason.NO_LAYERS
    assert plan.code is None
