"""What a step's row, its line in the terminal and the trackers say of sub-scores, task sets and tools."""

import contextlib
import dataclasses

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, tool_spec
from hs_jax.core.trajectory.tree import Call
from hs_jax.jobs.training.monitor.display import Display
from hs_jax.jobs.training.monitor.metrics import MAX_SCORES, episode_metrics
from hs_jax.workdir.curves import MAX_CURVES
from hs_jax.workdir.metrics_log import MetricsLog
from tests.support.episodes import token_call, token_episode
from tests.support.runs import metrics


def graded(task, reward, scores=None):
    episode = token_episode([token_call(None, [1], [2, 3, 4])], reward, task)
    return dataclasses.replace(episode, grade=Grade(reward, scores)) if scores else episode


def row_of(episodes):
    return episode_metrics(episodes, [1.0] * len(episodes))


def show(*rows):
    update = {"step": 1, "gradient_norm": 2, "logprob_gap_max": 0, "entropy": 0.5, "seconds": {"update": 3}}
    with contextlib.closing(Display(0, 2)) as display:
        for row in rows:
            display.step_done(row | update)


def test_a_row_has_sub_scores_overall_and_for_each_task_set():
    row = row_of(
        [
            graded("gsm/1", 0.3, {"correct": 0, "bonus": 0.3}),
            graded("gsm/1", 0.3, {"correct": 0, "bonus": 0.1}),
            graded("code/a/b", 1.0, {"correct": 1}),
            graded("code/a/b", 0.0),
            graded("lost/1", None),
        ]
    )
    assert row["scores"] == pytest.approx({"bonus": 0.2, "correct": 1 / 3})
    assert (row["scores_max"], row["scores_left_out"], row["groups_flat"]) == ({"bonus": 0.3, "correct": 1}, 0, 1)
    assert row["task_sets"] == {
        "code": {"reward_mean": 0.5, "episodes": 2, "scores": {"correct": 1}},
        "gsm": {"reward_mean": 0.3, "episodes": 2, "scores": {"bonus": 0.2, "correct": 0}},
        "lost": {"reward_mean": None, "episodes": 1, "scores": {}},
    }


def test_names_of_single_tasks_are_left_out_when_there_are_many_and_that_is_said_once(capsys):
    own = [graded(f"claw/{n}", 0.5, {f"check {n}.{k}": 0 for k in range(9)} | {"code": 1}) for n in range(16)]
    row = row_of([*own, graded("gsm/1", 1.0, {"correct": 1, "x" * 999: 1})])
    assert (list(row["scores"]), row["scores_left_out"]) == (["code", "correct"], 145)
    show(row, row)
    assert capsys.readouterr().err.count("leave out 145 sub-scores") == 1
    assert len(row_of([graded("one/1", 1.0, {f"check {k}": 0 for k in range(99)})])["scores"]) == MAX_SCORES


def test_calls_count_by_canonical_name_and_unknown_or_unread_ones_are_malformed():
    made = Message("assistant", "", tool_calls=(ToolCall("1", "sh", {}), ToolCall("2", "invented", {})))
    calls = [
        Call(None, "main", (), Reply(made), tools=(tool_spec("sh", "", None),)),
        Call(0, "main", (), Reply(Message("assistant", "", tool_calls=made.tool_calls[:1]), unparsed_calls=1)),
        Call(1, "main", (), Reply(Message("assistant", ""), truncated=True, unparsed_calls=1)),
    ]
    resolved = dataclasses.replace(made, tool_calls=(ToolCall("1", "sh", {}, "execute_bash"), made.tool_calls[1]))
    row = row_of([dataclasses.replace(token_episode(calls, 1.0), messages=(resolved,))])
    assert (row["tools"], row["malformed_fraction"]) == ({"execute_bash": 1}, 0.5)
    assert row_of([graded("gsm/1", 1.0)])["malformed_fraction"] is None


@pytest.mark.parametrize(
    ("scores", "shown"),
    [
        ({"correct": 0, "bonus": 0.29}, " (bonus 0.29, correct 0.00)"),
        ({"[red]a\n\x1b[2Jb": 1}, " ([red]a ?[2Jb 1.00)"),
        (dict.fromkeys("abcde", 1), ""),
    ],
)
def test_the_step_line_shows_a_few_sub_scores_with_entropy_length_and_truncation(scores, shown, capsys):
    show(row_of([graded("gsm/1", 0.29, scores)]))
    assert capsys.readouterr().err == (
        f"step 1/2  reward 0.290{shown}  gradient 2  gap 0.0e+00  entropy 0.5  length 3  cut off 0%  "
        "3.0 s  0:00:03 left\n"
    )


@contextlib.contextmanager
def logging_to(folder, trained=0):
    with contextlib.closing(MetricsLog(folder / "metrics.jsonl", folder / "tensorboard", trained)) as log:
        log.followers.append((sent := []).append)
        yield log, sent


def test_odd_names_stay_in_the_log_and_get_a_curve_each(tmp_path):
    scores = {"": 0, "a b": 1, "a/b": 2, "a_b": 3, "größe": 4}
    with logging_to(tmp_path) as (log, sent):
        log.write({"step": 1} | row_of([graded("my.set/1", 0.5, scores)]))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    drawn = {tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]}
    assert metrics(tmp_path)[0]["scores"] == scores
    assert sent[0]["scores"] == {"_": 0, "a_b": 1, "a_b_": 2, "a_b__": 3, "größe": 4}
    assert all(drawn[f"scores/{tag}"] == drawn[f"task_sets/my_set/scores/{tag}"] for tag in sent[0]["scores"])
    assert drawn["task_sets/my_set/reward_mean"] == 0.5


def test_trackers_get_a_bounded_number_of_curves_also_across_a_resume(tmp_path, capsys):
    names = set()
    for trained in (0, 40, 80):
        with logging_to(tmp_path, trained) as (log, sent):
            for step in range(trained + 1, trained + 41):
                log.write({"step": step, "scores": {"correct": 0, f"check{step}": 1}})
        names |= {name for row in sent for name in row["scores"]}
    assert len(names) == MAX_CURVES and sent[-1]["scores"] == {"correct": 0}
    assert "check120" in metrics(tmp_path)[-1]["scores"]
    assert capsys.readouterr().err.count("names under scores") == 1
