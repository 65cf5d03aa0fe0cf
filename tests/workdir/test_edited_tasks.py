"""A refusal to resume names the tasks that have changed."""

import json
import shutil

import pytest

from hs_jax.cli.main import main
from tests.support.endpoint import completion, serving
from tests.support.tasks import write_task

pytestmark = pytest.mark.ci


@pytest.fixture
def resume(tmp_path, bubblewrap, capsys):
    for name in ("a", "b", "c", "deeper/d"):
        write_task(tmp_path / "t" / name, inputs={"output/.DS_Store": ""})
    with serving(lambda body: completion("Done.")) as (url, _):

        def evaluate():
            where = [f"--workdir={tmp_path}/run", f"--tasks={tmp_path}/t", "--harnesses=base", "--limit=1"]
            return main(["eval", f"--endpoint={url}", "--endpoint-model=m", *where]), capsys.readouterr().err

        assert evaluate()[0] == 0
        yield evaluate


def test_edited_new_and_lost_tasks_are_named(resume, tmp_path):
    write_task(tmp_path / "t/a", checker="print(1)")
    shutil.move(tmp_path / "t/b", tmp_path / "t/e")
    status, said = resume()
    assert status == 2 and "what it was\n    t/a was edited\n    t/b is gone\n    t/e is new\nRestore" in said


def test_a_run_of_the_first_release_resumes_and_from_then_on_notices_all_edits(resume, tmp_path):
    record = json.loads((path := tmp_path / "run/config.json").read_text())
    path.write_text(json.dumps(record | {"fingerprints": {"eval.tasks": record["fingerprints"]["eval.tasks"]}}))
    status, said = resume()
    assert status == 0 and "read 4 tasks in part or not at all, such as t/a" in said
    shutil.rmtree(tmp_path / "t/c/input_files/output")
    shutil.rmtree(tmp_path / "t/deeper")
    status, said = resume()
    assert status == 2 and "t/c was edited\n    t/deeper/d is gone" in said
