"""A user's space, from its file to the report, mostly on the example of docs/harnesses.md#your-own-space."""

import csv
import json
import re
import shlex
from pathlib import Path

import pytest

import hs_jax
from hs_jax.acting.harness.factory import make_harness
from hs_jax.acting.harness.preview import preview
from hs_jax.acting.ray.inputs import environment_inputs
from hs_jax.cli.main import main
from hs_jax.core.design.sets import SETS, parse_set
from hs_jax.core.settings import HarnessSettings, ToolSettings
from tests.support.endpoint import completion, serving
from tests.support.runs import flags, using_devices
from tests.support.scripted import bash, episode_spec, observations, play
from tests.support.tasks import write_task

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "docs" / "examples" / "own_space.py"
OWN = {"harnesses.space": f"{EXAMPLE}:SPACE"}
PAGE = (ROOT / "docs/harnesses.md").read_text().partition("## Your own space")[2]


def shown(name, space=""):
    return preview(make_harness(name, HarnessSettings(space=space), ToolSettings()))


def write_space(path, text):
    path.write_text(f"from dataclasses import replace\nimport hs_jax\nsame = lambda b: b\nSPACE = {text}")
    return f"{path}:SPACE"


def test_a_harness_has_one_name_and_one_meaning_in_every_space():
    assert parse_set("base,S0T0O0C0W0M0,s0t0o3c0w0m1a2,S0T0O3C0W0A2B0M1") == ("S0T0O0C0W0", "S0T0O3C0W0A2M1")
    for code in SETS["cover3"]:
        assert shown(code, OWN["harnesses.space"]) == shown(code)


def test_an_added_level_starts_from_level_0_and_leaves_the_other_components(tmp_path):
    space = write_space(
        tmp_path / "space.py",
        """{"S": {"curt": lambda b: replace(b, system=("Be curt.",))},
        "T": {"few": lambda b: replace(b, tools=b.tools[:1])},
        "C": {"short": lambda b: replace(b, compaction=hs_jax.Compaction(1, 1, 0.5))}}""",
    )
    own, base = shown("S3T3O0C3W1", space), shown("S0T0O0C0W1")
    assert own["System prompt"] == base["System prompt"].replace(shown("S0T0O0C0W0")["System prompt"], "Be curt.")
    assert own["Tools"] == base["Tools"].split("\n\n")[0]
    assert "At 2 turns, or 50% of the context" in own


async def test_an_episode_runs_under_added_levels_and_a_perturbation(tiny_model, tmp_path, bubblewrap):
    task = write_task(tmp_path / "task")
    episode = await play(tiny_model, task, [bash("echo 42 | tee answer.txt"), "Done."], "S0T0O3C0W0M1+vague", OWN)
    assert (episode.reward, json.loads(observations(episode)[0])["output"].strip()) == (1, "42")
    assert episode.messages[0].content.endswith("Keep notes in /tmp/notes.txt.")
    assert EXAMPLE in environment_inputs(episode_spec(tiny_model, task, overrides=OWN).environment)


@pytest.mark.parametrize(
    ("space", "code", "message"),
    [
        ("{}", "S3T0O0C0W0", "S has levels 0 to 2"),
        ("{}", "S0T0O0C0W0M1+moved", "there is no M"),
        ("{'M': {'a': same}}", "S0T0O0C0W0M2", "M has levels 0 to 1"),
        ("[same]", "base", "is no mapping"),
        ("{'mem': {'a': same}}", "base", "'mem' is not one capital letter"),
        ("{'M': [same]}", "base", "M must map one or more names"),
        ("{'M': {'a': 'text'}}", "base", "M must map one or more names"),
        ("{'O': dict.fromkeys('abcdefgh', same)}", "base", "11 levels. The most is 10"),
        ("{'M': {'a': lambda b: 1 / 0}}", "S0T0O0C0W0M1", "M1 (a) failed: ZeroDivisionError"),
        ("{'M': {'a': lambda b: None}}", "S0T0O0C0W0M1", "must return a Blueprint"),
        ("{'M': {'a': lambda b: replace(b, system='text')}}", "S0T0O0C0W0M1", "system is a tuple"),
        ("{'O': {'a': lambda b: replace(b, observe=same)}}", "S0T0O3C0W0", "O3 (a) failed: TypeError"),
    ],
)
def test_a_mistake_is_named(space, code, message, tmp_path, capsys):
    assert main(["harness", "show", code, f"--config.harnesses.space={write_space(tmp_path / 'space.py', space)}"]) == 2
    assert message in capsys.readouterr().err


def test_design_refuses_an_unknown_level_and_claims_no_exposure_for_the_bandit(capsys):
    assert main(["design", "--harnesses=S0T0O3C0W0"]) == 2
    assert main(["design", "--config.schedule.kind=bandit", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["exposure"] is None


def test_the_page_and_the_example_hold_what_design_prints(capsys):
    assert main(["design", f"--config={EXAMPLE}", "--budget=24"]) == 0
    lines, config = capsys.readouterr().out.splitlines(), hs_jax.load_config(str(EXAMPLE))
    assert lines[-2:] == [f'config.harnesses.{key} = "{config.harnesses[key]}"' for key in ("train", "heldout")]
    for quoted in re.search(r"```text\n(.*?)\n```", PAGE, re.DOTALL)[1].splitlines():
        assert any(line.startswith(quoted.removesuffix("...")) if "..." in quoted else line == quoted for line in lines)


@pytest.mark.ci
def test_a_report_finds_the_users_levels_without_their_file(tmp_path, bubblewrap, capsys):
    def stumbles_over_notes(body):
        if body["messages"][-1]["role"] == "tool" or "Keep notes" in body["messages"][0]["content"]:
            return completion("Done.")
        return completion(calls=[("execute_bash", '{"command": "echo 42 > answer.txt"}')])

    for number in range(8):
        write_task(tmp_path / "suite" / f"task{number}")
    (space := tmp_path / "space.py").write_text(EXAMPLE.read_text())
    words = [f"--tasks={tmp_path}/suite", f"--workdir={tmp_path}/run", f"--config.harnesses.space={space}:SPACE"]
    words += ["--endpoint-model=m", "--harnesses=base,S0T0O3C0W0,S0T0O3C0W0M1"]
    with serving(stumbles_over_notes) as (url, _):
        assert main(["eval", f"--endpoint={url}", *words]) == 0
        other = write_space(tmp_path / "other.py", "{'O': {'output as JSON': same}, 'M': {'another': same}}")
        assert main(["eval", f"--endpoint={url}", *words, f"--config.harnesses.space={other}"]) == 2
    assert re.findall(r"the level (\w+)", capsys.readouterr().err) == ["M1"]
    space.unlink()
    for suffix in ("csv", "html"):
        assert main(["report", f"{tmp_path}/run", f"--out={tmp_path}/report.{suffix}"]) == 0
    rows = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    effects = {row["row"]: float(row["value"]) for row in rows if row["table"] == "effects"}
    assert effects == pytest.approx({"O3": 0, "M1": -1})
    page = (tmp_path / "report.html").read_text()
    assert "loses 100.0 points under M1: notes in a file." in page
    assert "Against harnesses without M." in page


@pytest.mark.full
def test_the_commands_of_the_page_run(tmp_path, monkeypatch, capsys, bubblewrap):
    monkeypatch.chdir(tmp_path)
    Path("docs").symlink_to(ROOT / "docs")
    short = {"train.steps": 2, "train.tasks_per_step": 4, "rollout.group_size": 2, "eval.limit": 1}
    with using_devices(1):
        for command in re.findall(r"^hs-jax (.*)", PAGE, re.MULTILINE):
            assert main([*shlex.split(command, comments=True), *flags(short) * ("report" not in command)]) == 0, command
    output, config = capsys.readouterr(), hs_jax.load_config(str(EXAMPLE))
    assert "None of the 24 held-out harnesses is trained on." in output.err
    assert "# Contract of `S0T0O3C0W0M1`" in output.out
    trained = {episode.harness for episode in hs_jax.read_episodes("runs/space")}
    assert trained - set(SETS["all243"])
    assert trained <= set(parse_set(config.harnesses.train))
    assert {one.harness for one in hs_jax.read_episodes("runs/space-eval")} == set(parse_set(config.harnesses.heldout))
    assert "output as JSON" in Path("runs/space/report.html").read_text()
