import shutil

import pytest

import hs_jax
from hs_jax.acting.chat.template import load_template
from tests.support.runs import BRIEF, reusing, short_run, using_devices
from tests.support.tasks import write_task


@pytest.fixture(scope="session")
def suite(tmp_path_factory, bubblewrap):
    folder = tmp_path_factory.mktemp("training") / "suite"  # Seeds depend on its name, which mktemp would number.
    for number in range(4):
        write_task(folder / f"task{number}", f"Write {number}.")
    return folder


@pytest.fixture(scope="session")
def brief_model(tiny_model, tmp_path_factory):
    """The tiny model, whose template leaves out the schemas of the tools. They are most of a prompt."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("brief") / "model")
    template = folder / "chat_template.jinja"
    text = template.read_text().replace("tool | tojson", "tool.function.name ~ tool.function.description")
    template.write_text(text)
    assert load_template(folder).dialect.has_native_tools, "or the schemas come back in plain messages"
    return folder


@pytest.fixture(scope="session")
def train(brief_model, suite):
    updates = {}

    def run(workdir, changes=None, devices=1, command=hs_jax.train):
        with using_devices(devices), reusing(updates):
            command(hs_jax.load_config("base", short_run(brief_model, suite, BRIEF | (changes or {}))), workdir)
        return workdir

    return run
