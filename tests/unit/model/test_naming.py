import pytest

from ddp_buckets_plugin.model.naming import name_ranks


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        ([1], "rank 1"),
        ([2, 1], "ranks 1 and 2"),
        (range(1, 8), "ranks 1–7"),
        ([0, 2, 3, 4, 9], "ranks 0, 2–4 and 9"),
        (range(0, 2048, 2), "1,024 ranks"),
    ],
)
def test_ranks_are_named_briefly(ranks, name):
    assert name_ranks(ranks) == name
