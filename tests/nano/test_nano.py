import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest

import hs_jax
from hs_jax.core.design.sets import SETS
from hs_jax.core.files.models import NANO
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.update import batch
from hs_jax.nano.build import build
from hs_jax.nano.demonstrate import demonstrate
from hs_jax.nano.teacher import FLAWS
from tests.support.models import our_logits, torch_logits
from tests.support.runs import using_devices

KNOWN = "copy:lookup:edit:recover"


@pytest.fixture
def one_device(bubblewrap):
    with using_devices(1):
        yield


def test_the_bundled_model_is_small_and_transformers_reads_it():
    assert sum(path.stat().st_size for path in NANO.iterdir()) < 5_000_000
    np.testing.assert_allclose(our_logits(NANO, range(128)), torch_logits(NANO, range(128)), atol=1e-3)


@pytest.mark.ci
def test_it_is_able_but_unreliable_on_its_pinned_wording(tmp_path, bubblewrap):
    overrides = {"eval.tasks": f"builtin:test:{KNOWN}", "eval.limit": 4}
    summary = hs_jax.evaluate(hs_jax.load_config("quickstart", overrides), tmp_path)
    assert 0.2 < summary["pass_at_1"]["value"] < 0.8
    assert json.loads((tmp_path / "config.json").read_text())["config"]["harnesses"]["wording"] == "terse"


def test_a_wording_that_has_changed_since_the_build_is_refused(tmp_path):
    model = shutil.copytree(NANO, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["hs_jax_wording"]["sha256"] = "0" * 64
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(hs_jax.UserError, match="terse wording has changed"):
        hs_jax.train(hs_jax.load_config("quickstart", {"model.path": str(model)}), tmp_path / "run")


@pytest.mark.ci
def test_without_its_flaws_the_teacher_always_succeeds(tmp_path, bubblewrap):
    demonstrate(tmp_path, 72, flawed=False)
    assert [episode.reward for episode in hs_jax.read_episodes(tmp_path)] == [1] * 72
    with pytest.raises(hs_jax.UserError, match="different run"):
        demonstrate(tmp_path, 72, "base", flawed=False)


def test_the_model_card_names_every_flaw_with_its_chance():
    card = (Path(__file__).parents[2] / "docs" / "quickstart.md").read_text()
    assert [name for name, chance in FLAWS.items() if f"| `{name}` | {chance:.0%} |" not in card] == []


@pytest.mark.full
def test_a_small_build_runs_and_sees_only_training_tasks_and_harnesses(tmp_path, one_device):
    build(tmp_path, tmp_path / "out", demonstrations=48, steps=2)
    episodes = list(hs_jax.read_episodes(tmp_path / "demonstrations"))
    assert {episode.harness for episode in episodes} <= set(SETS["train18"])
    assert {episode.task.split("/")[0] for episode in episodes} == {"builtin-train"}
    assert read_architecture(tmp_path / "out") == read_architecture(NANO)


def gain_from_a_short_run(workdir):
    overrides = {"train.steps": 8, "eval.tasks": f"builtin:test:{KNOWN}", "eval.limit": 12}
    hs_jax.train(hs_jax.load_config("quickstart", overrides), workdir)
    before, after = (
        statistics.fmean(e.reward for e in hs_jax.read_episodes(f)) for f in sorted(workdir.glob("eval/*"))
    )
    print(f"before {before:.3f}, after {after:.3f}")
    return after - before


@pytest.mark.ci
def test_grpo_raises_the_held_out_score(tmp_path, one_device, optimised):
    assert gain_from_a_short_run(tmp_path) > 0.1


@pytest.mark.full
def test_with_the_advantages_sign_flipped_it_falls(tmp_path, one_device, optimised, monkeypatch):
    right = batch.group_advantages
    monkeypatch.setattr(batch, "group_advantages", lambda *arguments, **options: -right(*arguments, **options))
    assert gain_from_a_short_run(tmp_path) < -0.1
