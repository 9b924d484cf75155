"""Which GPU a rank of the probe takes."""

import os

import pytest

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.recorder.probe_job import own_gpu

THIRD_OF_FOUR = {"LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4"}


@pytest.mark.parametrize(
    ("gpu_count", "visibility", "expected"),
    [(8, {}, 2), (4, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, 2), (1, {"CUDA_VISIBLE_DEVICES": "6"}, 0)],
)
def test_a_rank_takes_the_gpu_of_its_number_or_the_one_that_it_is_shown(gpu_count, visibility, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", THIRD_OF_FOUR | visibility)
    assert own_gpu(gpu_count) == expected


@pytest.mark.parametrize(("gpu_count", "visibility"), [(1, {}), (2, {"CUDA_VISIBLE_DEVICES": "0,1"})])
def test_ranks_that_would_share_a_gpu_are_told_to_use_gloo(gpu_count, visibility, monkeypatch):
    monkeypatch.setattr(os, "environ", THIRD_OF_FOUR | visibility)
    with pytest.raises(UsageError, match=rf"4 ranks and {gpu_count} GPU.*--backend gloo"):
        own_gpu(gpu_count)
