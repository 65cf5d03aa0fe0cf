"""Whole runs of a random Qwen3.5 that sees."""

import json
import shutil

import numpy as np
import pytest

import hs_jax
from hs_jax.core.errors import UserError
from hs_jax.core.trajectory.image_store import images_of
from tests.support.runs import metrics, using_devices
from tests.support.vision import Reference, picture

pytestmark = pytest.mark.ci

FROM_PIXELS = {
    **{"tasks.train": "miniwob:click-button:size=4", "tasks.grader": "reply_hash", "harnesses.train": "v0n2a2k2"},
    **{"train.steps": 1, "train.tasks_per_step": 2, "train.row_tokens": 16 * 1024, "rollout.group_size": 2},
    **{"rollout.max_turns": 2, "rollout.max_new_tokens": 4, "rollout.max_response_tokens": 512, "engine.max_batch": 2},
    **{"model.dtype": "float32", "model.image_size": 48, "optimizer.learning_rate": 1e-3},
}


def run(command, workdir, changes):
    with using_devices(1):
        command(hs_jax.load_config("base", FROM_PIXELS | changes), workdir)
    return metrics(workdir)


def test_a_run_trains_from_screenshots_resumes_and_exports_its_tower(chromium, seeing_model, tmp_path):
    changes = {"model.path": str(seeing_model)}
    run(hs_jax.train, tmp_path / "run", changes)
    rows = run(hs_jax.train, tmp_path / "run", changes | {"train.steps": 2})
    episodes = list(hs_jax.read_episodes(tmp_path / "run"))
    for row in rows:
        seen = {span.image.name for e in episodes if e.step == row["step"] for c in e.calls for span in c.tokens.images}
        assert row["gradient_norm"] > 0 and row["logprob_gap_max"] < 1e-3 and row["images_encoded"] == len(seen) >= 2
    assert len(list((tmp_path / "run" / "images").iterdir())) == len({i.name for e in episodes for i in images_of(e)})

    hs_jax.export(tmp_path / "run", tmp_path / "model", step=1)
    exported, tokens = Reference(tmp_path / "model"), episodes[-1].calls[0].tokens
    logits = exported.logits([*tokens.context, *tokens.sampled], [span.image for span in tokens.images])
    logprobs = logits[len(tokens.context) - 1 : -1, : len(exported.tokenizer)].log_softmax(-1).detach().numpy()
    np.testing.assert_allclose(logprobs[range(len(logprobs)), tokens.sampled], tokens.logprobs, atol=1e-3)


@pytest.mark.full
def test_sft_learns_what_only_the_pixels_tell(seeing_model, tmp_path):
    rows = []
    for number, answer in enumerate("ab"):
        (tmp_path / f"{answer}.png").write_bytes(picture(seed=number).read())
        turns = [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": answer}]
        rows.append(json.dumps({"messages": turns, "images": [f"{answer}.png"]}) + "\n")
    (tmp_path / "chats.jsonl").write_text("".join(rows))
    changes = {"model.path": str(seeing_model), "sft.data": str(tmp_path / "chats.jsonl"), "sft.batch_size": 2}
    changes |= {"train.steps": 19, "optimizer.learning_rate": 2e-2}
    least = min(row["loss"] * row["tokens_trained"] for row in run(hs_jax.sft, tmp_path / "run", changes))
    assert least < np.log(2), "which is half of what a blind guess costs the two"

    with pytest.raises(UserError, match=r"line 1.*max_image_pixels"):
        run(hs_jax.sft, tmp_path / "small", changes | {"rollout.max_image_pixels": 99})
    shutil.copy(tmp_path / "a.png", tmp_path / "b.png")
    with pytest.raises(UserError, match=r"sft\.data \(images\) names is not what it was"):
        run(hs_jax.sft, tmp_path / "run", changes | {"train.steps": 20})
