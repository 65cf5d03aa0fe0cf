import pytest

from tests.support.disk import small_disk
from tests.support.tasks import write_task


@pytest.fixture
def disk(tmp_path, bubblewrap):
    with small_disk(tmp_path / "disk") as disk:
        yield disk


@pytest.fixture
def task(tmp_path, bubblewrap):
    return write_task(tmp_path / "task")


@pytest.fixture
def audit(task):
    """The command line of an evaluation of one task, whose episodes run one at a time."""

    def words(url, workdir, *more):
        what = [f"--tasks={task}", "--harnesses=base", f"--workdir={workdir}", "--config.rollout.concurrency=1"]
        no_retries = ["--config.endpoint.retries=0", "--config.eval.retries=0"]
        return ["eval", f"--endpoint={url}", "--endpoint-model=m", *what, *no_retries, *more]

    return words
