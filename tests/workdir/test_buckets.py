import pickle
from pathlib import Path

import pytest

from hs_jax.core.errors import UserError
from hs_jax.workdir.writer import Workdir
from tests.support.offline import run_offline

HERE = Path(__file__).parent


@pytest.mark.ci
def test_the_lease_and_the_mirror(bubblewrap, tmp_path):
    run_offline(HERE / "offline_workdir.py", tmp_path)


@pytest.mark.full
def test_the_commands_on_a_bucket(bubblewrap, tmp_path):
    run_offline(HERE / "offline_commands.py", tmp_path)


@pytest.mark.parametrize(
    "url", ["s3://bucket/a", "gs://", "gs://bucket/a/../b", "gs://bucket/a*", Path("gs://bucket/a")]
)
def test_other_urls_are_refused(url):
    with pytest.raises(UserError, match="gs://BUCKET/FOLDER"):
        Workdir(url)


def test_a_local_workdir_survives_pickling(tmp_path):
    copy = pickle.loads(pickle.dumps(Workdir(tmp_path)))
    assert (copy.checkpoints, copy.compiled) == (tmp_path / "checkpoints", f"{tmp_path}/compiled")
