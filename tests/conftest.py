import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep every test, and every process that one starts, out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDP_BUCKETS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
