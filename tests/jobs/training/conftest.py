import pytest

import hs_jax
from tests.support.runs import short_run, using_devices
from tests.support.tasks import write_task


@pytest.fixture(scope="session")
def suite(tmp_path_factory, bubblewrap):
    folder = tmp_path_factory.mktemp("training") / "suite"  # Seeds depend on its name, which mktemp would number.
    for number in range(4):
        write_task(folder / f"task{number}", f"Write {number}.")
    return folder


@pytest.fixture(scope="session")
def train(tiny_model, suite):
    def run(workdir, changes=None, devices=1, command=hs_jax.train):
        with using_devices(devices):
            command(hs_jax.load_config("base", short_run(tiny_model, suite, changes)), workdir)
        return workdir

    return run
