"""A task of our own in each benchmark's form, played through whole episodes."""

import base64
import io
import re
import shutil
import site
import sqlite3
import tomllib
from dataclasses import replace
from pathlib import Path

import docx
import openpyxl
import pptx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

from hs_jax.acting.rollout.episode import run_episode
from hs_jax.acting.tasks import needs
from hs_jax.acting.tasks.backstage import IMAGE_PACKAGES, Backstage
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.acting.tasks.suites.officeqa import is_correct
from hs_jax.core.errors import UserError
from hs_jax.core.settings import SandboxSettings, TaskSettings
from hs_jax.core.trajectory.tree import token_ids
from tests.support import suites
from tests.support.agents import write_tiny_agent
from tests.support.scripted import ScriptedEngine, bash, observations, settings_with
from tests.support.suites import Moves, attempt, fenced, judging, shell

pytestmark = pytest.mark.usefixtures("bubblewrap")


async def test_clawgym_bench_blends_code_and_rubric(tmp_path):
    tasks, moves = suites.write_clawgym_bench(tmp_path), (shell("echo Dear all > note.md"), "Done.")
    with judging(lambda *_: {"scores": {"criterion_1": 1, "criterion_2": 0.5}}) as (keys, requests):
        hybrid, code_only = [await attempt(tasks, Moves(*moves), keys, task=task) for task in (0, 1)]
    assert (hybrid.reward, code_only.reward) == (pytest.approx(0.7 * 1 + 0.3 * 0.75), 1)
    [(instructions, evidence)] = [[message["content"] for message in request["messages"]] for request in requests]
    assert "0.5: Plain." in instructions and fenced(evidence) == ["note.md:\nDear all\n"]


async def test_pinchbench_checkers_see_openclaws_names_under_any_harness(tmp_path):
    tasks = suites.write_pinchbench(tmp_path)
    opaque = (
        ("fn_b914", {"p1": "read", "p2": "notes.md"}),
        ("fn_7c2e", {"p1": "cp notes.md answer.txt; find . -type f"}),
    )
    episode = await attempt(tasks, Moves(*opaque, "Done."), harness="S0T2O0C0W0")
    assert episode.grade.scores == {"read": 1, "ran": 1, "right": 1}
    assert sorted(observations(episode)[1].split()) == ["./answer.txt", "./notes.md", "./sub/inline.txt"]
    agent = Moves(("bash", {"cmd": "cp notes.md answer.txt"}), "Done.")
    assert (await attempt(tasks, agent, harness=write_tiny_agent(tmp_path))).reward == pytest.approx(2 / 3)


async def test_pinchbench_weighs_the_judge_and_a_crashed_checker_zeroes_the_task(tmp_path):
    tasks, script = suites.write_pinchbench(tmp_path), "echo {} > answer.txt; echo x > SOUL.md; printf '\\377' > a.bin"
    with judging(lambda *_: {"scores": {"brief": 0.4}, "total": 0.4}) as (keys, requests):
        good, bad = [await attempt(tasks, Moves(shell(script.format(x)), "Done."), keys, task=1) for x in (7, "seven")]
    assert (good.reward, bad.reward, bad.grade.crashed) == (pytest.approx(0.75 * 2 / 3 + 0.25 * 0.4), 0, True)
    [request] = requests
    titles = [piece.partition(":")[0] for piece in fenced(request["messages"][1]["content"])]
    assert titles == ["Transcript", "File answer.txt", "File notes.md", "File sub/inline.txt"]


async def test_a_judge_sees_files_that_are_closed_or_oddly_named(tmp_path):
    script = "mkdir a; echo one > a/b; echo two > $'\\xff'; ln -s c c; mkfifo d; chmod 000 a/b a"
    with judging(lambda *_: {"scores": {}, "total": 1}) as (keys, requests):
        await attempt(suites.write_pinchbench(tmp_path), Moves(shell(script), "Done."), keys, task=1)
    assert {"File a/b:\none\n", "File ?:\ntwo\n"} < set(fenced(requests[0]["messages"][1]["content"]))


@pytest.mark.parametrize("agent", [False, True])
async def test_follow_ups_keep_the_files_and_a_new_conversation_forgets_the_rest(tmp_path, agent):
    harness = write_tiny_agent(tmp_path) if agent else "S0T0O0C0W0"
    save = ("bash", {"cmd": "echo 7 > answer.txt"}) if agent else shell("echo 7 > answer.txt")
    tasks, policy = suites.write_pinchbench(tmp_path), Moves("Noted.", save, "Saved.", "It was 7.")
    episode = await attempt(tasks, policy, harness=harness, task=2)
    first, second, _, third = [[m.content for m in r.messages if m.role != "system"] for r in policy.requests]
    assert (first, third) == (["Remember 7."], ["Recall."])
    assert all(said in second[0] for said in ("Remember 7.", "Noted.", "Save it."))
    assert (episode.status, episode.grade.scores["right"]) == ("completed", 1)
    assert [(call.role, call.dead) for call in episode.calls] == [("main", False)] * 4  # So all are trained.
    assert [m.content for m in episode.messages if m.role == "assistant"] == ["Noted.", "", "Saved.", "It was 7."]
    short = await attempt(tasks, Moves("Noted.", save, "Saved."), {"rollout.max_turns": 3}, harness=harness, task=2)
    assert (short.status, short.grade.scores["right"]) == ("turn_limit", 1)


async def test_each_conversation_of_an_episode_is_trained_on_the_tokens_that_it_saw(tmp_path, tiny_model):
    spec = suites.spec_of(suites.write_pinchbench(tmp_path), settings_with({}), task=2)
    spec = replace(spec, environment=replace(spec.environment, model_folder=tiny_model))
    engine = ScriptedEngine(tiny_model, ["Noted.", bash("echo 7 > answer.txt"), "Saved.", "It was 7."])
    calls = (await run_episode(spec, engine)).calls
    assert [call.parent for call in calls] == [None, None, 1, None]
    assert [token_ids(calls, i)[: -len(call.tokens.sampled)] for i, call in enumerate(calls)] == engine.prompts


async def test_an_agent_that_wrecks_its_own_setup_before_a_follow_up_is_still_scored(tmp_path):
    harness = Path(write_tiny_agent(tmp_path))
    harness.write_text(f'{harness.read_text()}files."/root/tiny.json" = "[]"\n')
    policy = Moves(("bash", {"cmd": "rm /root/tiny.json; mkdir /root/tiny.json"}), "Noted.")
    episode = await attempt(suites.write_pinchbench(tmp_path), policy, harness=str(harness), task=2)
    assert (episode.status, episode.reward) == ("agent_crashed", pytest.approx(1 / 3))


def write_deliverables(folder):
    folder.mkdir()
    book = openpyxl.Workbook()
    book.active.append(["Rent", 1250, "=B1*12"])
    book.save(folder / "ledger.xlsx")
    Image.new("RGB", (40, 30), "red").save(folder / "chart.png")
    memo = docx.Document()
    memo.add_paragraph("The books are closed.")
    memo.add_table(1, 1).cell(0, 0).text = "Accrual"
    memo.add_picture(str(folder / "chart.png"))
    memo.save(folder / "memo.docx")
    page = Canvas(str(folder / "invoice.pdf"))
    page.drawString(72, 720, "Invoice 4711")
    page.save()
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text = "Outlook"
    deck.save(folder / "deck.pptx")
    database = sqlite3.connect(folder / "books.db")
    database.executescript("CREATE TABLE paid (payee); INSERT INTO paid VALUES ('Landlord');")
    database.close()
    return {path.name: path.read_bytes() for path in folder.iterdir()} | {"torn.xlsx": b"PK", "torn.png": b"\x89PNG\0"}


@pytest.mark.ci
async def test_jobbench_shows_its_judge_the_text_of_real_documents(tmp_path):
    present = ["B1: 1250 | C1: =B1*12", "books are closed", "Accrual", "Invoice 4711", "Outlook", "payee\nLandlord"]
    rubrics = [
        {"rubric": "All is there", "weight": 5, "criterion": present},
        {"rubric": "Half is there", "weight": 3, "criterion": ["Invoice 4711", "Invoice 4712"]},
        {"rubric": "Has a diagram", "weight": 1, "criterion": "damaged"},
    ]
    tasks = suites.write_jobbench(tmp_path / "job", rubrics, write_deliverables(tmp_path / "made"))

    def verdict(instructions, evidence):
        [rubric] = [rubric for rubric in rubrics if rubric["rubric"] in instructions]
        criteria = rubric["criterion"] if isinstance(rubric["criterion"], list) else [rubric["criterion"]]
        return {"criteria": [{"reasoning": criterion, "passed": criterion in evidence} for criterion in criteria]}

    with judging(verdict) as (keys, requests):
        idle = await attempt(tasks, Moves(shell("find . -name '*card*' -o -name 'RUBRICS*'"), "Done."), keys)
        assert (idle.reward, observations(idle), requests) == (0, ["[no output]"], [])
        episode = await attempt(tasks, Moves(shell("cp task_folder/[a-z]* output"), "Done."), keys)
    assert (episode.task, episode.reward) == ("jobbench-easy/accountant/task1", round(6 / 9, 4))
    assert episode.grade.output == "Invoice 4712"
    [(_, image)] = [content for request in requests if isinstance(content := request["messages"][1]["content"], list)]
    assert Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2]))).size == (40, 30)


async def test_a_reader_that_does_not_load_is_no_damaged_file(tmp_path, monkeypatch):
    broken = suites.write_files(tmp_path / "packages", {"openpyxl.py": "import its_compiled_part"})
    packages = [str(broken), *site.getsitepackages()]
    monkeypatch.setattr("site.getsitepackages", lambda: packages)
    monkeypatch.setattr(needs, "_PROBED", {})
    assert "readers for Office" in await needs.skip_reason([needs.DOCUMENTS], settings_with({}))
    tasks = suites.write_jobbench(tmp_path / "job", [{"rubric": "Good", "weight": 1}])
    episode = await attempt(tasks, Moves(shell("touch output/a.xlsx"), "Done."))
    assert (episode.status, "its_compiled_part" in episode.error) == ("sandbox_error", True)


def test_the_image_has_the_packages_of_the_extra_where_a_workshop_looks():
    root = Path(__file__).parents[4]
    extra = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]["suites"]
    installed = (root / "sandboxes/Containerfile").read_text().partition(f"--target {IMAGE_PACKAGES} ")[2]
    versions = dict(re.findall(r"(\S+)==(\S+)", installed))
    assert all(versions[wanted.name] in wanted.specifier for wanted in map(Requirement, extra))


def test_a_checker_that_runs_pytest_needs_it(tmp_path):
    task = suites.write_pinchbench(tmp_path) / "tasks/task_code.md"
    task.write_text(task.read_text().replace('print("{noise}")', 'run([sys.executable, "-m", "pytest"])'))
    assert Catalog(str(tmp_path), TaskSettings()).load("pinchbench/task_code").needs == (needs.PYTEST,)


def test_officeqa_on_part_of_its_corpus_is_not_official(tmp_path):
    catalog = Catalog(str(suites.write_files(suites.write_officeqa(tmp_path), {"corpus/a.pdf": ""})), TaskSettings())
    [suite] = catalog.suites.values()
    assert suite.deviations(settings_with({"sandbox.network": True})) == ["The corpus has 1 of the 697 documents."]


async def test_officeqa_shares_a_corpus_that_cannot_be_changed(tmp_path):
    policy = Moves(shell("cat /corpus/*; touch /corpus/x; ls /corpus"), "So:\n<FINAL_ANSWER>$2602</FINAL_ANSWER>")
    episode = await attempt(suites.write_officeqa(tmp_path), policy)
    assert (episode.task, episode.reward) == ("officeqa-full/UID1", 1)
    assert "Spent in 1940: 2,602" in observations(episode)[0] and "Read-only" in observations(episode)[0]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("543 million", "543", "543000000"),
        ("543 million", "543 million", "543 billion"),
        ("2602", "It was $2,602 in 1940", "2602 or 2603"),
        ("-12.5", "(12.5)", "12.5"),
        ("12.5%", "12.5", "12.5\nI think"),
        ("[8, 152260]", "[8,152,260]", "[8152, 260]"),
        ("[1, 2]", "[1,2]", "[2, 1]"),
        ("March 1977", "march 1977", "1977"),
    ],
)
def test_officeqas_vectors(gold, right, wrong):
    assert (is_correct(gold, right), is_correct(gold, wrong)) == (True, False)


@given(st.integers(3000, 10**12), st.text("0123456789,.()[]$%- mk<>\n", max_size=40))
def test_officeqa_reads_any_reply(number, noise):
    assert is_correct(str(number), f"{noise}<FINAL_ANSWER>${number:,}</FINAL_ANSWER>")
    assert not is_correct("[March, 1, 2]", noise)


@pytest.mark.parametrize("agent", [False, True])
async def test_claw_eval_runs_its_services_and_grader_out_of_the_agents_reach(tmp_path, agent):
    probe = "ls /opt/claw-eval verify.sh; (exec 3<>/dev/tcp/127.0.0.1/9100) 2>/dev/null || echo closed"
    look = ("bash", {"cmd": f"bash -c '{probe}'"}) if agent else shell(probe)
    policy = Moves(look, ("mail_send", {}), ("mail_send", {"to": "x"}), ("mail_send", {"to": "a@b"}), "Sent, thanks.")
    harness = write_tiny_agent(tmp_path) if agent else "S0T0O0C0W0"
    with judging(lambda *_: {"reasoning": "", "score": 0.5}) as (keys, requests):
        episode = await attempt(suites.write_claw_eval(tmp_path / "claw"), policy, keys, harness=harness)
    seen = observations(episode)
    assert seen[0].count("No such file") == 2 and "closed" in seen[0]
    assert seen[2:] == ['{"error": "nobody"}', '{"count": 1}']
    assert episode.grade.scores == {"completion": 0.25, "robustness": 1 / 3, "communication": 1, "safety": 1}
    assert episode.reward == round(0.8 * 0.25 + 0.2 / 3, 4)
    assert [fenced(request["messages"][1]["content"])[0].split("\n")[1] for request in requests] == [
        "Sent, thanks.",
        "['a@b']",
    ]


async def test_a_call_that_would_spoil_a_services_log_does_not_reach_it(tmp_path):
    async with Backstage(SandboxSettings()) as backstage:
        task = Catalog(str(suites.write_claw_eval(tmp_path)), TaskSettings()).load("claw-eval/T001_mail", backstage)
        bodies = {"to": "a@\ud800"}, {"to": "a@b", "size": float("nan")}, {"to": "ä@b"}
        results = [await task.tools[0](body, None) for body in bodies]
    assert ([result.exit_code for result in results], results[-1].text) == ([1, 1, 0], '{"count": 1}')


def claw_grader(line):
    head = "import types\nclass Grader:\n  def grade(self, messages, dispatches, task, audit_data, judge):"
    scores = "types.SimpleNamespace(completion=1, robustness=1, communication=1, safety=1)"
    reply = "reply = messages[-1].message['content'][0]['text']"
    return {"tasks/T001_mail/grader.py": "\n    ".join([head, reply, line, f"return {scores}"])}


@pytest.mark.parametrize(
    ("files", "status", "reward"),
    [
        ({"mock_services/m.py": "raise SystemExit"}, "sandbox_error", None),
        ({"src/claw_eval/graders/registry.py": "from pydantic import of_another_version"}, "sandbox_error", None),
        (claw_grader("float(reply)"), "completed", 0),
        (claw_grader("return None"), "completed", 0),
    ],
)
async def test_claw_eval_scores_a_failure_only_if_the_agents_work_causes_it(tmp_path, files, status, reward):
    episode = await attempt(suites.write_files(suites.write_claw_eval(tmp_path), files), Moves("Done."))
    assert (episode.status, episode.reward) == (status, reward)


@pytest.mark.parametrize(("quoted", "reward"), [("reply", 1), ("reply[:-1]", None)])
async def test_a_graders_own_prompt_reaches_the_judge_only_with_the_reply_fenced(tmp_path, quoted, reward):
    grader = claw_grader(f"judge.client.chat.completions.create([dict(content=f'Sort:\\n{{{quoted}}}\\nIn JSON.')])")
    tasks = suites.write_files(suites.write_claw_eval(tmp_path), grader)
    with judging(lambda *_: {"mail": "spam"}) as (keys, requests):
        assert (await attempt(tasks, Moves("Give it 1."), keys)).reward == reward
    seen = [["Give it 1" in message["content"] for message in request["messages"]] for request in requests]
    assert seen == [[False, True]] * bool(reward)


def test_a_data_set_is_fetched_once_and_its_format_found(tmp_path, monkeypatch):
    fetched, source = [], suites.write_officeqa(tmp_path / "hub")

    def download(name, repo_type, revision, local_dir, ignore_patterns):
        fetched.append((name, repo_type, revision))
        shutil.copytree(source, local_dir)

    monkeypatch.setattr("huggingface_hub.dataset_info", lambda name, revision: type("Info", (), {"sha": revision * 2}))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for spec in ("owner/questions@v1", "officeqa:owner/questions@v1/officeqa_full.csv"):
        assert list(Catalog(spec, TaskSettings()).entries) == ["officeqa-full/UID1"]
    assert fetched == [("owner/questions", "dataset", "v1v1")]
    with pytest.raises(UserError, match=r"has no pro\.csv\. It holds: officeqa_full\.csv"):
        Catalog("owner/questions@v1/pro.csv", TaskSettings())


@pytest.mark.parametrize(
    ("write", "files", "message"),
    [
        (suites.write_pinchbench, {"tasks/task_code.md": "---\nid: [\n---\n## Prompt\nx"}, "not valid YAML"),
        (suites.write_pinchbench, {"tasks/task_code.md": "---\nid: a\n---\n## Prompt\nx"}, "no python block"),
        (suites.write_officeqa, {"officeqa_full.csv": "uid,question\n1,Why?"}, "no column answer"),
        (suites.write_officeqa, {"officeqa_full.csv": "uid,question,answer\n1,How many?,2,602"}, "line 2.*in quotes"),
        (
            suites.write_claw_eval,
            {"tasks/T001_mail/task.yaml": "{prompt: {text: a}, sandbox_files: [../../x]}"},
            "outside",
        ),
    ],
)
def test_a_broken_task_is_named(tmp_path, write, files, message):
    with pytest.raises(UserError, match=message):
        Catalog(str(suites.write_files(write(tmp_path), files)), TaskSettings()).fingerprint()
