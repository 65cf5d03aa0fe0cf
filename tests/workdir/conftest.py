import pytest

from hs_jax.core.files import bucket
from tests.support.gcs import serving_gcs


@pytest.fixture
def gcs(monkeypatch):
    with serving_gcs() as (server, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        bucket._client.cache_clear()
        yield server
