import json
import shlex
import shutil

import pytest

import hs_jax
from hs_jax.cli.main import main, split_overrides
from hs_jax.core.config import settings_of
from hs_jax.core.design.sets import SETS, parse_set
from hs_jax.core.design.space import balance_of
from hs_jax.jobs.study.plan import plan_runs
from hs_jax.jobs.study.protocol import load_study
from hs_jax.jobs.training.learner import Learner
from tests.support import suites
from tests.support.agents import require, write_tiny_agent
from tests.support.models import write_model, write_moe
from tests.support.runs import flags, metrics, short_run, using_devices

NANO = {"train.steps": 2, "train.tasks_per_step": 2, "rollout.group_size": 4, "eval.limit": 2, "engine.max_batch": 4}
NANO |= {"harnesses.heldout": "S0T2O1C1W2"}


def study(root, config, *words, overrides=None):
    with using_devices(1):
        return main(["study", f"--config={config}", f"--workdir={root}", *words, *flags(overrides or {})])


def runs_of(name):
    defined = load_study(name)
    return plan_runs(name, defined, defined.arms, defined.seeds, {}, "root")


@pytest.mark.full
def test_a_study_goes_on_past_a_failed_run_resumes_it_and_keeps_its_protocol(tmp_path, bubblewrap, monkeypatch, capsys):
    words, update, updates = ["--arms=untrained,single", "--seeds=0,1"], Learner.train, []

    def failing_once(learner, step, batches):
        updates.append(step)
        if len(updates) == 2:
            raise MemoryError
        return update(learner, step, batches)

    monkeypatch.setattr(Learner, "train", failing_once)
    overrides = NANO | {"checkpoint.every": 1}
    assert study(tmp_path, "nano_study", *words, overrides=overrides) == 1
    assert "Not finished: single, seed 0." in capsys.readouterr().err
    assert study(tmp_path, "nano_study", *words, overrides=overrides) == 0
    assert updates == [1, 2, 1, 2, 2]
    table, single = capsys.readouterr().out, json.loads((tmp_path / "study.json").read_text())["arms"]["single"]
    for seed, run in single["seeds"].items():
        scored = json.loads((tmp_path / f"single/seed_{seed}/eval/summary.json").read_text())
        tokens = sum(row["tokens_sampled"] for row in metrics(tmp_path / f"single/seed_{seed}/train"))
        assert (run["score"], run["updates"], run["tokens"]) == (scored["pass_at_1"]["value"], 2, tokens)
    assert single["seeds"]["0"]["tokens"] != single["seeds"]["1"]["tokens"]
    assert {episode.step for episode in hs_jax.read_episodes(tmp_path / "single/seed_0/eval")} == {2}

    assert study(tmp_path, "nano_study", *words, overrides=NANO | {"rollout.concurrency": 3}) == 0
    again = capsys.readouterr()
    assert (again.out in table, "Run 1" in again.err) == (True, False)
    for key in ("train.steps", "eval.runs", "optimizer.learning_rate"):
        assert study(tmp_path, "nano_study", *words, overrides=NANO | {key: 3}) == 2
        assert f"another protocol:\n  {key} was" in capsys.readouterr().err

    assert study(tmp_path, "nano_study", "--arms=single", "--seeds=1", overrides=NANO) == 0
    assert capsys.readouterr().out == again.out
    shutil.rmtree(tmp_path / "single/seed_0/train")
    for _ in ("with no training", "with another"):
        assert study(tmp_path, "nano_study", *words, overrides=NANO) == 2
        assert "seed_0/eval does not score the end" in capsys.readouterr().err
        shutil.copytree(tmp_path / "single/seed_1/train", tmp_path / "single/seed_0/train", dirs_exist_ok=True)
        record = tmp_path / "single/seed_0/train/config.json"
        record.write_text(record.read_text().replace('"seed": 1', '"seed": 0'))


@pytest.mark.parametrize(
    ("defined", "words", "message"),
    [
        ({"arms": {"a": {"overrides": {"train.step": 1}}}}, [], "Arm a: Unknown config key train.step. Did you mean"),
        ({"arms": {"a": {}, "b": {"overrides": {"harnesses.train": "bse"}}}}, [], "Arm b: Unknown harness bse"),
        ({"arms": {"../a": {}}}, [], "should match pattern"),
        ({"arms": {"a": {"override": {}}}}, [], "arms.a.override: Extra inputs"),
        ({"arms": {"base": {}, "b": {"against": "bse"}}}, [], "Did you mean base?"),
        ({"arms": {"a": {}}}, ["--arms=b*"], "no arm matches 'b*'. Choose from a."),
        ({"arms": {"a": {}}}, ["--seeds=0-2"], "must list whole numbers"),
        ({"arms": {"a": {}}}, ["--config.seed=1"], "Use --seeds"),
        ({"arms": {"a": {"overrides": {"seed": 1}}}}, [], "sets the seed of each run"),
        ({"arms": {"a": {}}}, ["--config.eval.tasks="], "would have no score"),
        ({"arms": {"a": {"against": "a, c"}}}, [], "is set against c, which is no arm"),
        ({"arms": {"a": {"evaluations": ["bse"]}}, "evaluations": {"base": {}}}, [], "Did you mean base?"),
        ({"arms": {"a": {}}, "evaluations": {"b": {"harnesses.heldout": "bse"}}}, [], "Arm a: Unknown harness bse"),
        ({"arms": {"a": {}}, "evaluations": {"b": {"seed": 1}}}, [], "sets the seed of each run"),
        ({"arms": {"a": {"demonstrations": {}}}}, [], "only the command sft learns from demonstrations"),
        ({"arms": {"a": {}}, "start": {"teacher": "m:t"}}, [], "a teacher needs demonstrations"),
        ({"arms": {"a": {}}, "start": {}}, [], "The start: sft.data is not set"),
        ({"arms": {"a": {}}, "start": {"demonstrations": {}, "teacher": "builtins:dict"}}, [], "has no reply"),
        ({"arms": {"a": {"overrides": {"model.path": "nano"}}}, "start": {}}, [], "begins with the study's start"),
        (
            {"arms": {"a": {"overrides": {"tasks.train": "builtin:trian"}}}, "start": {"demonstrations": {}}},
            [],
            "Arm a",
        ),
        ({"arms": {"a": {}}}, ["--redraw"], "has no scored run of this study"),
        ({"arms": {"a": {}}}, ["--config=quickstart"], "does not define get_study"),
    ],
)
def test_a_mistake_in_any_arm_is_told_before_the_first_one_runs(tmp_path, bubblewrap, capsys, defined, words, message):
    source = f"import hs_jax\nget_config = lambda: hs_jax.load_config('quickstart')\nget_study = lambda: {defined}"
    (tmp_path / "mine.py").write_text(source)
    assert study(tmp_path / "study", tmp_path / "mine.py", *words) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "study").exists()


def test_a_dry_run_prints_commands_with_the_same_settings(capsys):
    assert study("root", "table1", "--dry-run") == 0
    lines = [split_overrides(shlex.split(line)) for line in capsys.readouterr().out.splitlines()]
    stages = [stage for run in runs_of("table1") for stage in run.stages]
    assert len(stages) == 2 * (1 + 6 * 2)
    for (words, overrides), stage in zip(lines, stages, strict=True):
        assert words == ["hs-jax", stage.command, "--config=base", f"--workdir={stage.workdir}"]
        assert settings_of(hs_jax.load_config("base", overrides)) == stage.settings


def test_a_dry_run_keeps_the_empty_override_that_tells_a_launch_script_not_to_start_ray(capsys):
    assert study("root", "table1", "--dry-run", "--config.rollout.ray=") == 0
    assert all("--config.rollout.ray=" in shlex.split(line) for line in capsys.readouterr().out.strip().split("\n"))


def test_only_the_all_243_arm_meets_a_held_out_harness_and_each_seed_draws_its_own_18():
    sets = {(run.arm, run.settings.seed): parse_set(run.settings.harnesses.train) for run in runs_of("nano_study")}
    assert {arm for (arm, _), names in sets.items() if set(names) & set(SETS["heldout18"])} == {"all243"}
    assert [len(names) for names in {sets["random18", seed] for seed in range(3)}] == [18] * 3
    assert balance_of(parse_set("cover3")).strength == 1
    assert not set(parse_set("cover3")) & set(SETS["heldout18"])


def verdict(instructions, evidence):
    """Fits the questions of all three suites."""
    scores = {"criterion_1": 1, "criterion_2": 0.5}
    return {"scores": scores, "total": 0.8, "criteria": [{"reasoning": "", "passed": True}]}


@pytest.mark.full
@pytest.mark.parametrize(
    ("write", "arms", "rows"),
    [
        (write_model, "4b-untrained,4b-sft,4b-grpo-single,4b-ppo-scaling", 4),
        (write_model, "4b-grpo-openclaw,4b-grpo-scaling,4b-ppo-single", 3),
        (write_moe, "30b-*", 7),
    ],
)
def test_table1_runs_shrunk_with_a_stand_in_judge(tmp_path, bubblewrap, monkeypatch, capsys, write, arms, rows):
    limits = {}
    if "openclaw" in arms or rows == 7:
        require("openclaw")
        limits = {"rollout.max_prompt_tokens": 32_256}
    else:
        monkeypatch.setenv("HS_JAX_CACHE", str(tmp_path / "cache"))
    chat = {"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Done."}]}
    (tmp_path / "chats.jsonl").write_text(json.dumps(chat))
    benchmarks = [
        suites.write_clawgym_bench(tmp_path / "bench"),
        suites.write_jobbench(tmp_path / "job", [{"rubric": "Good", "weight": 1}]),
        suites.write_pinchbench(tmp_path / "pinch"),
    ]
    changes = {"eval.tasks": ",".join(map(str, benchmarks)), "eval.runs": 1, "tasks.grader": ""}
    changes |= {"harnesses.heldout": f"S0T2O1C1W2,{write_tiny_agent(tmp_path)}", "harnesses.wording": "terse"}
    changes |= {"train.steps": 1, "train.tasks_per_step": 1, "sft.data": tmp_path / "chats.jsonl", "sft.batch_size": 3}
    changes |= {"sglang.chips": 0, "engine.tensor": 1, "engine.cache_gb": 0.1, "mesh.sequence": 1}
    changes |= {"rollout.max_turns": 1, "rollout.concurrency": 2}
    model = write(tmp_path / "model", max_position_embeddings=32_768)
    with suites.judging(verdict) as (keys, _):
        overrides = short_run(model, "builtin:train:copy:size=4", changes | keys | limits)
        assert study(tmp_path / "study", "table1", f"--arms={arms}", overrides=overrides) == 0

    found, table = json.loads((tmp_path / "study" / "study.json").read_text())["arms"], capsys.readouterr().out
    assert len(found) == rows
    for name, arm in found.items():
        # A random model does nothing, so the points are the judge's: 0.25 x 0.8 on one of three PinchBench tasks.
        assert len(arm["cells"]) == 6
        assert arm["cells"]["pinchbench, white-box"]["value"] == pytest.approx(0.2 / 3)
        assert arm["updates"] == ("untrained" not in name)
        assert arm["paper"] is None or f"{arm['paper']:.2f}" in table
    assert "pinchbench did not follow its official protocol" in table
