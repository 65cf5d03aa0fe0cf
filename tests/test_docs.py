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
from hs_jax.jobs.study.protocol import load_study, plan_runs
from tests.support.endpoint import completion, serving
from tests.support.runs import flags, using_devices

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]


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


def test_every_command_parses_and_its_config_loads():
    examples = [words for page in PAGES for words in commands(page)]
    assert len(examples) > 30
    for example in examples:
        words, overrides = split_overrides(example)
        name = getattr(_parser().parse_args(words), "config", None) or "base"
        if words[0] == "study":
            study = load_study(name)
            assert plan_runs(name, study.arms, [0], overrides, "root")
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
SHORT |= {"rollout.max_new_tokens": 24, "engine.max_batch": 2}
STAND_INS = {
    "MODEL|THEIR_FOLDER|HuggingFaceTB/.*": "nano",
    "TASKS|ClawGym-Agents/.*": "builtin:train:copy:size=2",
    "v5p-32": "h100-8",
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, bubblewrap):
    workdir = tmp_path_factory.mktemp("docs") / "run"
    with using_devices(1):
        hs_jax.train(hs_jax.load_config("quickstart", SHORT | {"harnesses.heldout": "base"}), workdir)
    return workdir


@pytest.mark.ci
@pytest.mark.parametrize(
    ("page", "workdirs"),
    [
        ("../README.md", ""),
        ("evaluation.md", ""),
        pytest.param("pytorch.md", "a", marks=pytest.mark.full),
        ("report.md", "a b"),
        ("schedules.md", ""),
        ("tasks.md", ""),
        ("training.md", "teacher"),
        pytest.param("transfer.md", "", marks=pytest.mark.full),
    ],
)
def test_a_pages_commands_run_in_turn(page, workdirs, trained, tmp_path, monkeypatch, capsys):
    """Shortened, on nano. `workdirs` are the runs that the page takes for granted."""
    monkeypatch.chdir(tmp_path)
    for name in workdirs.split():
        shutil.copytree(trained, tmp_path / "runs" / name)
    Path("chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    assert commands(DOCS / page)
    with serving(lambda body: completion("Done.")) as (url, _), using_devices(1):
        for words in commands(DOCS / page):
            for pattern, stand_in in (STAND_INS | {"URL|http://.*": url}).items():
                words = [re.sub(f"(^|=)({pattern})$", rf"\g<1>{stand_in}", word) for word in words]
            shorter = flags(SHORT) if words[0] in ("train", "sft", "eval") else []
            assert main([*words, *shorter]) == 0, (words, capsys.readouterr().err)


def test_the_example_study_plans_its_runs(tmp_path, capsys):
    (tmp_path / "study.py").write_text(blocks(DOCS / "studies.md", "python")[0])
    assert main(["study", f"--config={tmp_path}/study.py", f"--workdir={tmp_path}", "--dry-run"]) == 0
    trainings = [line for line in capsys.readouterr().out.splitlines() if line.startswith("hs-jax train")]
    assert ["schedule.kind=random" in line for line in trainings] == [False, True] * 3


@pytest.mark.full
def test_the_python_example_runs(tmp_path, monkeypatch, capsys, bubblewrap):
    monkeypatch.chdir(tmp_path)
    with using_devices(1):
        exec(blocks(DOCS / "extending.md", "python")[0], {})
    assert capsys.readouterr().out.splitlines()[-1].count(",") == 2 * 64 - 1
    assert (tmp_path / "my-model/model.safetensors").exists()
