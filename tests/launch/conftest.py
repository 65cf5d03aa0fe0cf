import pytest


@pytest.fixture(autouse=True)
def no_bucket(monkeypatch):
    """Without --config, a workdir is read. The real client would ask a metadata server for credentials."""
    monkeypatch.setattr("hs_jax.core.files.bucket._client", lambda: pytest.fail("A bucket was read."))
