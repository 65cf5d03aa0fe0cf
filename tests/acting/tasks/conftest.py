import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """For verdicts and data sets."""
    monkeypatch.setenv("HS_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
