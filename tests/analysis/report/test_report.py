import csv
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.analysis.report.charts import Axis
from hs_jax.analysis.report.sample import Sample
from hs_jax.cli.main import main
from hs_jax.core.design.sets import SETS, parse_set
from hs_jax.core.trajectory.store import write_episodes
from hs_jax.workdir.writer import Workdir
from tests.support.endpoint import completion, serving
from tests.support.offline import run_offline
from tests.support.tasks import write_task
from tests.support.workdirs import episode, write_config, write_evaluation, write_results, write_rows

BASE, OTHER = "S0T0O0C0W0", "S0T1O0C0W0"
TASKS = [f"suite/{number}" for number in range(10)]


def page_of(*workdirs):
    out = workdirs[0].parent / "out.html"
    assert main(["report", *map(str, workdirs), f"--out={out}"]) == 0
    return BeautifulSoup(out.read_text(), "html.parser")


def words(page, selector):
    return " ".join(" ".join(part.text for part in page.select(selector)).split())


def samples_in(page):
    return json.loads(page.select_one("#data").text)["samples"]


def rows_of(*workdirs):
    out = workdirs[0].parent / "out.csv"
    assert main(["report", *map(str, workdirs), f"--out={out}"]) == 0
    with out.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def values(rows, table):
    return {(r["row"], r["column"]): float(r["value"]) for r in rows if r["table"] == table and r["value"]}


def blind_to_xml(body):
    """Copies what `cat` printed, unless that comes wrapped in XML."""
    results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    if len(body["messages"]) == 1 or len(results) == 2 or any("<observation>" in result for result in results):
        return completion("Done.")
    shell = next(t["function"] for t in body["tools"] if "bash" in t["function"]["description"].lower())
    command = "echo 42 > answer.txt" if results else "echo 42"
    return completion("Plan.", [(shell["name"], json.dumps({shell["parameters"]["required"][0]: command}))])


def evaluate(tmp_path, tasks, harnesses):
    for number in range(tasks):
        write_task(tmp_path / "suite" / f"t{number}", f"Task {number}")
    with serving(blind_to_xml) as (url, _):
        where = [f"--workdir={tmp_path}/run", f"--tasks={tmp_path}/suite", f"--harnesses={harnesses}"]
        assert main(["eval", f"--endpoint={url}", "--endpoint-model=m", *where]) == 0
    return tmp_path / "run"


@pytest.mark.ci
def test_an_evaluation_of_a_policy_that_is_blind_to_a_level_flags_that_level(tmp_path, bubblewrap):
    page = BeautifulSoup((evaluate(tmp_path, 8, "heldout18") / "report.html").read_text(), "html.parser")
    assert words(page, ".effects :is(.loss, .gain) .name b") == "O2"
    assert "The model loses 100.0 points under O2: output in XML." in words(page, "#summary")
    assert "identify no interaction" in words(page, "#effects")


def test_a_report_that_fails_costs_an_evaluation_nothing(tmp_path, bubblewrap, capsys):
    with mock.patch("hs_jax.analysis.report.write.gather", side_effect=MemoryError("too large")):
        run = evaluate(tmp_path, 1, BASE)
    assert "The report was not written: too large" in capsys.readouterr().err
    assert json.loads((run / "summary.json").read_text())["pass_at_1"]["value"] == 1
    assert main(["report", str(run)]) == 0
    assert words(BeautifulSoup((run / "report.html").read_text(), "html.parser"), ".score") == "100.0"


def test_gaps_suites_and_categories(tmp_path):
    rewards = {BASE: 0.9, OTHER: 0.7, "codex": 0.4, f"{OTHER}+timeouts": 0.6, "a+b.py:Mine": 0.8}
    episodes = [episode(task, name, reward) for task in TASKS for name, reward in rewards.items()]
    episodes += [episode("more/a", BASE, 0.9), episode("more/a", "codex", None)]
    run = write_evaluation(tmp_path / "run", episodes, trained_under=[BASE])
    suites = {"suite": {"tasks": 10, "official": False, "deviations": ["Another judge."]}}
    write_rows(run / "tasks.json", {"suites": suites, "categories": {TASKS[0]: "mail"}, "skipped": {"s/x": "No web."}})
    rows = rows_of(run)
    assert values(rows, "gaps") == pytest.approx(
        {
            ("held-out", "familiar"): -0.2,
            ("codex", "familiar"): -0.5,
            ("a+b.py:Mine", "familiar"): -0.1,
            ("'+timeouts", "unperturbed"): -0.1,
        }
    )
    assert values(rows, "effects") == pytest.approx({("T1", ""): -0.2})
    assert values(rows, "categories") == pytest.approx({("mail", ""): 0.68, ("suite", ""): 0.68, ("more", ""): 0.9})
    assert [key for key in values(rows, "suites") if key[0] == "more"] == [("more", "familiar")]
    assert values(rows, "official protocol") == {("suite", "Another judge."): 0}
    assert values(rows, "not scored") == {("engine_error", ""): 1}
    assert [(row["row"], row["column"]) for row in rows if row["table"] == "skipped"] == [("s/x", "No web.")]
    page = page_of(run)
    assert "loses 50.0 points under codex. Against familiar harnesses." in words(page, "#summary")
    assert "Not scored: 1 engine_error" in words(page, "#summary")
    assert all(text in words(page, "#scores") for text in ("40.0†", "10 tasks", "Another judge.", "No web."))


def scored(folder, rewards, tasks=TASKS, trained_under=()):
    episodes = [episode(task, name, reward) for task in tasks for name, reward in rewards.items()]
    return write_evaluation(folder, episodes, trained_under)


@pytest.mark.parametrize(
    ("names", "trained_under", "gap"),
    [
        (["codex", "pi"], [], ("pi", "codex")),
        (["pi", BASE], ["pi"], ("held-out", "pi")),
        ([BASE, OTHER], [f"{BASE}+timeouts"], ("held-out", "familiar")),
        ([f"{BASE}+renamed", f"{BASE}+renamed+vague"], [], ("'+renamed+vague", "'+renamed")),
    ],
)
def test_a_gap_finds_its_reference(tmp_path, names, trained_under, gap):
    run = scored(tmp_path / "run", dict(zip(names, (1, 0.5), strict=True)), trained_under=trained_under)
    assert values(rows_of(run), "gaps") == {gap: -0.5}


def test_a_transfer_test_is_summed_up_briefly_and_hides_no_suite(tmp_path):
    rewards = {name: 1 - number / 10 for number, name in enumerate(parse_set("base+transfer"))}
    page = page_of(scored(tmp_path / "run", rewards, [f"{suite}/{n}" for suite in "ab" for n in range(4)]))
    assert "loses 90.0 points under +moved. The workspace moves" in words(page, "#summary")
    assert "6 more gaps are clear" in words(page, "#summary")
    tables = [[(th.text, th["colspan"]) for th in table.select(".suite")] for table in page.select(".scores")]
    assert tables == [[("a", "1"), ("b", "1")], [("a", "9")], [("b", "9")]]


def test_a_base_model_shares_its_columns_with_the_trained_one(tmp_path):
    base = scored(tmp_path / "base", {BASE: 0.1, OTHER: 0.2})
    page = page_of(base, scored(tmp_path / "trained", {BASE: 0.3, OTHER: 0.4}, trained_under=[BASE]))
    assert words(page, ".scores thead th") == "suite familiar held-out overall"
    assert words(page, ".scores b") == "10.0 20.0 15.0 30.0 40.0 35.0"
    assert "white-box" in words(page_of(base), ".scores thead")


def test_a_model_that_fails_everything_is_not_called_robust(tmp_path):
    summary = words(page_of(scored(tmp_path / "run", dict.fromkeys(SETS["heldout18"], 0))), "#summary")
    assert "Each task scored the same under every harness." in summary and "ruled out" not in summary


def test_a_flag_among_the_metrics_is_a_number_in_a_spreadsheet(tmp_path):
    run = write_config(tmp_path / "run", "train")
    write_rows(run / "metrics.jsonl", {"step": 1, "update_skipped": False}, {"step": 2, "update_skipped": True})
    assert list(values(rows_of(run), "metrics").values()) == [0, 1]


def test_the_full_space_shows_an_interaction(tmp_path):
    run = write_config(tmp_path / "run", "eval")
    rewards = {name: 0.0 if "T2" in name and "C1" in name else 1.0 for name in SETS["all243"]}
    cells = [{"task": task, "harness": name, "reward": rewards[name]} for task in TASKS[:8] for name in rewards]
    write_rows(run / "results.jsonl", *(cell | {"run": 0, "status": "completed"} for cell in cells))
    page = page_of(run)
    assert "identify 40 of 40 pairs, with 1 clearly apart from zero" in words(page, "#effects")
    assert words(page, "#effects details .loss b") == "T2 C1 \N{MINUS SIGN}100.0"


def test_two_models_are_compared_on_what_both_ran(tmp_path):
    """The tasks differ far more than the models, so only pairing shows the difference."""
    old = [episode(task, BASE, number / 20) for number, task in enumerate(TASKS)]
    new = [episode(one.task, BASE, one.reward + 0.02 + n / 1000) for n, one in enumerate(old)]
    new += [episode("suite/extra", BASE, 1), episode(TASKS[0], OTHER, 1)]
    runs = write_evaluation(tmp_path / "a" / "run", old), write_evaluation(tmp_path / "b" / "run", new)
    (change,) = (row for row in rows_of(*runs) if row["table"] == "change")
    assert (change["source"], change["column"], change["tasks"]) == ("b/run", "a/run", "10")
    assert 0.02 < float(change["low"]) < float(change["value"]) == pytest.approx(0.0245)
    assert "ahead of a/run" in words(page_of(*runs), "#summary")


def test_two_models_are_compared_suite_by_suite(tmp_path):
    old = scored(tmp_path / "old", {BASE: 0.5}, ["a/1", "b/1"])
    new = write_evaluation(tmp_path / "new", [episode("a/1", BASE, 1), episode("b/1", BASE, 0)])
    write_rows(new / "tasks.json", {"categories": {"a/1": "mail", "b/1": "mail"}})
    assert values(rows_of(old, new), "change in suites") == {("a", "old"): 0.5, ("b", "old"): -0.5}
    assert words(page_of(old, new), "#comparison details .name") == "a suite b suite"


def test_the_interval_of_a_score_is_that_of_scipys_bootstrap(tmp_path):
    from scipy import stats

    rewards = np.random.default_rng(0).random(60)
    run = write_evaluation(tmp_path / "run", (episode(f"s/{n}", BASE, reward) for n, reward in enumerate(rewards)))
    (overall,) = (row for row in rows_of(run) if row["table"] == "overall")
    expected = stats.bootstrap([rewards], np.mean, method="percentile", rng=0).confidence_interval
    assert [float(overall[key]) for key in ("low", "high")] == pytest.approx(expected, abs=0.006)


def test_consistency_tells_harnesses_from_sampling(tmp_path):
    rewards = {("s/a", BASE): [1, 1], ("s/a", OTHER): [0, 0], ("s/b", BASE): [1, 0], ("s/b", OTHER): [1, 1]}
    episodes = [episode(*cell, reward, run) for cell in rewards for run, reward in enumerate(rewards[cell])]
    assert values(rows_of(write_evaluation(tmp_path / "run", episodes)), "consistency") == {
        ("", "across harnesses"): 0.75,
        ("", "across runs"): 0.25,
        ("s/a", "across harnesses"): 1,
        ("s/b", "across harnesses"): 0.5,
    }


def test_a_judges_marks_are_averaged_within_harnesses_first(tmp_path):
    run = write_evaluation(tmp_path / "run", [episode("s/a", BASE, 1)])
    marks = [(BASE, 5), (BASE, 5), (BASE, 5), (OTHER, 1)]
    same = {"task": "s/a", "run": 0, "judge": "j-1"}
    rows = [same | {"harness": name, "scores": {"state_tracking": mark}} for name, mark in marks]
    write_rows(run / "behaviours.jsonl", *rows)
    assert values(rows_of(run), "model-labelled behaviours")["", "state_tracking"] == pytest.approx(0.6)
    assert "Model-labelled by j-1 on 4 episodes" in words(page_of(run), "#effects")


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "@SUM(A1)", "-2", " +3", "\t4", 'a,"b"\nc', "half a pair \ud83d"]
    rows = rows_of(write_evaluation(tmp_path / "run", [episode(name, BASE, -1) for name in names]))
    shown = [*(f"'{name}" for name in names[:5]), names[5], "half a pair ?"]
    assert values(rows, "episodes") == {(name, BASE): -1 for name in shown}


def test_a_live_run_with_torn_and_damaged_lines_is_read_without_its_lock(tmp_path):
    run = write_config(tmp_path / "run", "train", {"train.steps": 5, "eval.tasks": "suite"})
    write_rows(run / "metrics.jsonl", {"step": 1, "reward_mean": 0.5, "loss": None, "tokens_trained": 7})
    for step in (1, 2):
        write_episodes(Workdir(run).episodes_of(step), [episode("s/a", BASE, n, n, step) for n in (0, 1)])
    first = write_results(run / "eval" / "step_000000", [episode(task, BASE, 1) for task in TASKS])
    (first / "summary.json").unlink()
    for path in (run / "metrics.jsonl", first / "results.jsonl", first / "episodes" / "episodes.jsonl"):
        path.write_bytes(path.read_bytes() + (b"\0\0\xff\n" if path.name == "results.jsonl" else b"") + b'{"format_v')
    with Workdir(run).lock():
        page = page_of(run)
    assert words(page, ".warning") == f"Left out: 1 damaged record in {first}/results.jsonl."
    assert all(text in words(page, "#summary") for text in ("step 1 of 5", "evaluation has not finished", "10 tasks"))
    reasons = {(entry["step"], entry["untrained"]) for entry in samples_in(page)[1]["entries"]}
    assert reasons == {(1, ""), (2, "its step has not finished")}


@pytest.mark.parametrize("command", ["train", "sft", "eval", "serve"])
def test_a_run_that_has_only_begun(tmp_path, command):
    run = write_config(tmp_path / "run", command)
    assert "Nothing has been evaluated yet." in words(page_of(run), "#summary")
    assert rows_of(run) == []


def test_a_run_in_which_everything_failed_shows_its_episodes(tmp_path):
    page = page_of(write_evaluation(tmp_path / "run", [episode("s/a", BASE, None)]))
    assert "Not scored: 1 engine_error" in words(page, "#summary")
    assert not page.select(".score")
    assert len(samples_in(page)[0]["entries"]) == 1


def test_served_episodes_and_sft(tmp_path):
    served = write_config(tmp_path / "served", "serve", {"endpoint.url": "http://me:secret@127.0.0.1/v1?key=secret"})
    write_episodes(served / "episodes" / "episodes.jsonl", [episode(f"e{n}", "served", 3 * n, n) for n in (0, 1)])
    tuned = write_config(tmp_path / "tuned", "sft")
    write_rows(tuned / "metrics.jsonl", *({"step": n, "reward_mean": None, "loss": 1 / n} for n in range(1, 400)))
    page = page_of(served, tuned)
    assert (words(page, ".score"), words(page, "figcaption")) == ("150.0", "Loss")
    assert "http://127.0.0.1/v1" in words(page, "#comparison")
    assert "secret" not in str(page)


def test_mistakes_are_named_and_overwrite_nothing(tmp_path, capsys):
    run = write_evaluation(tmp_path / "run", [episode("s/a", BASE, 1)])
    newer = write_evaluation(tmp_path / "newer", [])
    write_rows(newer / "results.jsonl", {"format_version": 2})
    for arguments, message in [
        ([tmp_path / "absent"], "is not a workdir"),
        ([run / "results.jsonl"], "is not a workdir"),
        ([newer], "Upgrade it"),
        ([run, f"--out={run}/results.jsonl"], "ends in .html or .csv"),
        ([run, f"--out={run}/results.jsonl/a.html"], "Cannot write"),
    ]:
        assert main(["report", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
    assert json.loads((run / "results.jsonl").read_text())["reward"] == 1
    assert not (tmp_path / "absent").exists()


def test_a_report_needs_no_jax(tmp_path):
    run = write_evaluation(tmp_path / "run", [episode("s/a", name, 1) for name in SETS["heldout18"]])
    code = "import sys; from hs_jax.cli.main import main; sys.exit(main() or 'jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, "report", run]).returncode == 0


@given(st.lists(st.integers(1, 2000), min_size=1, max_size=60), st.randoms())
def test_a_sample_keeps_to_its_limits_and_keeps_a_rare_kind(sizes, random):
    offers = [("common", rank, size) for rank, size in enumerate(sizes)] + [("rare", -1, 0)]
    random.shuffle(offers)
    sample = Sample(most_entries=10, most_bytes=5000)
    for kind, rank, size in offers:
        sample.offer(kind, rank, lambda kind=kind, size=size: {"kind": kind, "packed": "x" * size})
    assert len(sample.entries) <= 10
    assert sum(len(entry["packed"]) for entry in sample.entries) <= 5000
    assert "rare" in [entry["kind"] for entry in sample.entries]


@given(st.lists(st.floats(-(2**40), 2**40, width=32), min_size=1))
def test_an_axis_holds_its_values(numbers):
    axis = Axis.spanning(numbers)
    assert 2 <= len(axis.ticks) <= 7
    assert all(0 <= axis.at(number) <= 100 for number in numbers)


@pytest.mark.full
def test_buckets_and_weights_and_biases(bubblewrap, tmp_path):
    run_offline(Path(__file__).with_name("offline_services.py"), tmp_path)
