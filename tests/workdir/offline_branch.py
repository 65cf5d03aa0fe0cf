"""A branch that is steered in the stand-in for GCS. Each command is a process of its own, with an empty mirror."""

import json
import shutil
import subprocess

from hs_jax.workdir.reader import StoredRun
from tests.support.runs import HS_JAX, flags, short_run
from tests.support.tasks import write_task

RUN = "gs://bucket/run"


def test_it_resumes_from_its_workdir_alone_with_new_limits(gcs, tiny_model, tmp_path):
    def sft(workdir, config, *words):
        subprocess.run([*HS_JAX, "sft", f"--workdir={workdir}", *flags(config), *words], check=True)

    (chats := tmp_path / "chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    config = {"sft.data": chats, "sft.batch_size": 1, "train.steps": 1, "harnesses.wording": "terse"}
    sft(parent := tmp_path / "parent", short_run(tiny_model, "", config))
    config |= {"eval.tasks": write_task(tmp_path / "suite/task"), "harnesses.heldout": "base", "eval.every": 1}
    sft(RUN, short_run(parent, "", config | {"checkpoint.best": "reward", "checkpoint.keep": 1}))
    shutil.rmtree(parent)
    sft(RUN, {"train.steps": 2, "rollout.max_new_tokens": 3}, "--change")

    run, evaluations = StoredRun(RUN), gcs.files("run/eval")
    assert run.kept_steps() == [1, 2] and [change.key for change in run.read_record().changes] == [
        "rollout.max_new_tokens"
    ]
    assert [score["step"] for score in json.loads(gcs.files("run")["best.json"])["scores"]] == [0, 1, 0, 1, 2]
    for folder, tokens in [("before_change_1/step_000000", 6), ("step_000000", 3), ("step_000001", 3)]:
        assert (
            len(json.loads(evaluations[f"{folder}/episodes/episodes.jsonl"])["calls"][0]["tokens"]["sampled"]) == tokens
        )
