import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hs_jax
from hs_jax.cli.main import _parser, main, split_overrides
from hs_jax.core.config import flatten
from hs_jax.jobs.study.plan import plan_runs
from hs_jax.jobs.study.protocol import load_study
from tests.support.endpoint import completion, serving
from tests.support.own_code import NO_SANDBOX
from tests.support.runs import flags, metrics, using_devices

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
GUIDES = ["training", "tasks", "harnesses", "agents", "browser", "evaluation"]
GUIDES += ["experiments", "scaling", "launching", "extending", "troubleshooting"]
OTHERS = ["quickstart", "concepts", "status", "configuration", "workdir", "security", "performance"]
OTHERS += ["architecture", "testing"]


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """The words after `hs-jax`, with the optional ones put in."""
    lines = "".join(blocks(page, "bash|sh")).replace("\\\n", " ").splitlines()
    found = [re.sub(r"\[--config\.a\.b.*?\]|[\[\]]", "", line) for line in lines if line.startswith("hs-jax ")]
    return [shlex.split(re.sub(r"=N\b", "=1", line).partition(" > ")[0], comments=True)[1:] for line in found]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


def test_the_manual_keeps_to_its_pages_and_its_length():
    pages = list(DOCS.rglob("*.md"))
    assert sorted(page.stem for page in pages) == sorted(GUIDES + OTHERS)
    assert sum(len(page.read_text().split()) for page in pages) <= 20_000
    assert len(PAGES[0].read_text().split()) < 650


def test_every_config_key_is_documented_with_its_default():
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", (DOCS / "configuration.md").read_text(), re.MULTILINE)
    defaults = flatten(hs_jax.default_config().to_dict())
    assert dict(rows) == {key: f"`{value}`" if value != "" else "" for key, value in defaults.items()}


def test_every_public_name_loads_and_is_documented():
    text = (DOCS / "extending.md").read_text()
    assert [name for name in hs_jax.__all__ if not (getattr(hs_jax, name) and f"`{name}" in text)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_page_that_a_tracked_file_cites_exists():
    search = ["git", "grep", "-InoE", r"docs/[[:alnum:]_-]+\.md(#[[:alnum:]_-]+)?", "--", ":!tests/release/stored_*"]
    broken = []
    for found in subprocess.check_output(search, cwd=ROOT, text=True).splitlines():
        path, _, anchor = found.rpartition(":")[2].partition("#")
        if not (ROOT / path).exists() or (anchor and anchor not in anchors(ROOT / path)):
            broken.append(found)
    assert broken == []


def test_the_code_in_the_guide_is_that_of_the_examples_and_they_are_short():
    *quoted, _ = blocks(DOCS / "extending.md", "python")
    examples = [(DOCS / f"examples/{name}.py").read_text() for name in ("sums", "shop", "mix")]
    assert quoted and [code for code in quoted if code not in "".join(examples)] == []
    assert all(len(text.splitlines()) < 40 for text in examples)


def test_every_command_parses_and_its_config_loads():
    examples = [words for page in PAGES for words in commands(page)]
    assert len(examples) > 30
    for example in examples:
        words, overrides = split_overrides(example)
        name = getattr(_parser().parse_args(words), "config", None) or "base"
        if words[0] == "study":
            study = load_study(name)
            assert plan_runs(name, study, study.arms, [0], overrides, "root")
        else:
            hs_jax.load_config("base" if name.endswith((".py", "FILE")) else name, overrides)


def test_the_tasks_that_the_readme_writes_into_a_clone_do_not_fail_its_linter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    for name in (".gitignore", "pyproject.toml"):
        shutil.copy(ROOT / name, name)
    [write] = [words for words in commands(PAGES[0]) if words[:2] == ["tasks", "write"]]
    assert main(write) == 0
    assert subprocess.run([sys.executable, "-m", "ruff", "check", "."]).returncode == 0


SHORT = {"train.steps": 1, "train.tasks_per_step": 1, "rollout.group_size": 2, "rollout.max_turns": 2, "eval.limit": 1}
SHORT |= {"rollout.max_new_tokens": 24, "engine.max_batch": 2, "harnesses.heldout": "base"}
STAND_INS = {
    "HuggingFaceTB/.*": "nano",
    "ClawGym-Agents/.*": "builtin:train:copy:size=2",
    "(?<=sft.data=)runs/short": "runs/short,chats.jsonl",  # So short a run may have solved nothing.
}


def shortened(words):
    shorter = flags(SHORT) if words[0] in ("train", "sft", "eval", "study") else []
    return [*words, *shorter, *["--limit=1"] * (words[0] == "eval")]


@pytest.fixture
def clone(tmp_path, monkeypatch, bubblewrap):
    """Where a page's commands find the examples, and leave their files."""
    monkeypatch.chdir(tmp_path)
    Path("docs").symlink_to(DOCS)
    with using_devices(1):
        yield tmp_path


@pytest.mark.ci
@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_opens_with_a_command_that_runs_as_written(guide, clone, capsys, request):
    """Shortened, but with nothing put in place of its words."""
    if guide == "browser":
        request.getfixturevalue("chromium")
    introduction, _, rest = (DOCS / f"{guide}.md").read_text().partition("```bash\n")
    assert len(introduction.split()) < 50
    program, *words = shlex.split(rest.replace("\\\n", " ").splitlines()[0], comments=True)
    if program == "hs-jax":
        assert main(shortened(words)) == 0, capsys.readouterr().err
    else:
        (clone / "gcloud").symlink_to(shutil.which("false"))  # A laptop has none, and a real one must not be called.
        subprocess.run([program, *words], cwd=ROOT, env=os.environ | {"PATH": f"{clone}:{os.defpath}"}, check=True)


@pytest.mark.ci
@pytest.mark.parametrize(("reads", "reward"), [(1, 1.0), (2, 0.5)])
def test_the_own_task_example_rewards_a_model_that_uses_its_tool(reads, reward, clone):
    """nano never calls that tool."""

    def answer(body):
        results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
        if len(results) < reads:
            return completion(calls=[("first_word", '{"path": "draft.txt"}')])
        if len(results) == reads:
            return completion(calls=[("execute_bash", f'{{"command": "echo {results[0]} > memo.txt"}}')])
        return completion("Done.")

    with serving(answer) as (url, _):
        overrides = {"endpoint.url": url, "endpoint.model": "m", "harnesses.heldout": "base", "eval.limit": 1}
        summary = hs_jax.evaluate(hs_jax.load_config("docs/examples/own_task.py", overrides), "run")
    assert summary["pass_at_1"]["value"] == reward


def run_example(name, *arguments):
    subprocess.run([sys.executable, f"docs/examples/{name}.py", *arguments], check=True)


@pytest.mark.ci
def test_the_example_teacher_uses_the_tool_under_every_training_harness(clone):
    run_example("own_teacher", "runs/teacher")
    episodes = list(hs_jax.read_episodes("runs/teacher"))
    assert {episode.reward for episode in episodes} == {1.0} and len({episode.harness for episode in episodes}) == 18
    assert {episode.messages[2].tool_calls[0].canonical_name for episode in episodes} == {"first_word"}


@pytest.mark.ci
def test_the_sums_example_raises_the_share_of_correct_answers_without_a_sandbox_or_a_sign_of_trouble(
    clone, optimised, capsys
):
    run_example("make_sums")
    for words in commands(DOCS / "extending.md"):
        if "--config=docs/examples/sums.py" in words:
            assert main([*words, *flags(NO_SANDBOX)]) == 0
    before, after = (json.loads(path.read_text()) for path in sorted(clone.glob("runs/sums/eval/*/summary.json")))
    assert after["scores"]["correct"] > before["scores"]["correct"] + 0.1
    assert "Warning: step" not in capsys.readouterr().err


@pytest.mark.ci
def test_the_shop_example_trains(clone):
    """nano cannot do it. tests/acting/tasks/test_users.py has a script that can."""
    assert main(shortened(["train", "--config=docs/examples/shop.py", "--workdir=run", *flags(NO_SANDBOX)])) == 0
    assert [episode.reward for episode in hs_jax.read_episodes("run")] == [0, 0]


@pytest.mark.ci
def test_the_mix_example_trains_on_its_sets_by_their_weights(clone):
    run_example("make_sums")
    assert main(["train", "--config=docs/examples/mix.py", "--config.eval.limit=9", "--workdir=run"]) == 0
    for row in metrics(clone / "run"):
        sets = row["task_sets"]
        assert {name: own["episodes"] for name, own in sets.items()} == {"builtin-train": 48, "sums-train": 16}
        assert "is_a_number" in sets["sums-train"]["scores"] and sets["builtin-train"]["reward_mean"] > 0


@pytest.mark.full
@pytest.mark.parametrize(
    "page", ["../README", "training", "tasks", "harnesses", "evaluation", "experiments", "extending"]
)
def test_a_pages_commands_run_in_turn(page, clone, capsys):
    """Shortened, on nano. The SmolLM2 study is left out."""
    Path("chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    examples = [words for words in commands(DOCS / f"{page}.md") if "--config=smollm2" not in " ".join(words)]
    assert examples
    if page == "extending":
        run_example("make_sums")
    with serving(lambda body: completion("Done.")) as (url, _):
        for words in examples:
            for pattern, stand_in in (STAND_INS | {"URL": url}).items():
                words = [re.sub(f"(^|=)({pattern})$", rf"\g<1>{stand_in}", word) for word in words]
            assert main(shortened(words)) == 0, (words, capsys.readouterr().err)


def test_the_example_study_plans_its_runs(tmp_path, capsys):
    (tmp_path / "study.py").write_text(blocks(DOCS / "experiments.md", "python")[0])
    assert main(["study", f"--config={tmp_path}/study.py", f"--workdir={tmp_path}", "--dry-run"]) == 0
    trainings = [line for line in capsys.readouterr().out.splitlines() if line.startswith("hs-jax train")]
    assert ["schedule.kind=random" in line for line in trainings] == [False, True] * 3


@pytest.mark.full
def test_the_python_example_runs(tmp_path, monkeypatch, capsys, bubblewrap):
    monkeypatch.chdir(tmp_path)
    with using_devices(1):
        exec(blocks(DOCS / "extending.md", "python")[-1], {})
    assert capsys.readouterr().out.splitlines()[-1].count(",") == 2 * 64 - 1
    assert (tmp_path / "my-model/model.safetensors").exists()
