import dataclasses
import json
import math

import pytest

from hs_jax.core.errors import UserError
from hs_jax.core.trajectory.atif.load import holds_atif, load_atif
from hs_jax.core.trajectory.atif.write import atif_text
from hs_jax.core.trajectory.episode import Episode, Status
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall
from hs_jax.core.trajectory.tree import Call, conversation, token_ids
from tests.support.atif import random_episode, save, step, trajectory, trial
from tests.support.episodes import token_call, token_episode

SEEDS = range(150)
COPIED, COMPACTED = {"is_copied_context": True}, {"context_management": {"type": "compaction", "boundary": "replace"}}


def loaded(path, document=None):
    imported = load_atif(str(save(path, document) if document else path))
    [episode] = imported.episodes
    return episode, " ".join(imported.warnings)


def said(episode):
    """Each call's role, with its whole conversation."""
    calls = episode.calls
    return [(call.role, *(one.content for one in conversation(calls, at))) for at, call in enumerate(calls)]


def refer(**reference):
    return {"subagent_trajectory_ref": [reference]}


def test_any_episode_comes_back_whole_but_for_its_token_ids(tmp_path):
    for seed in SEEDS:
        episode = random_episode(seed)
        calls = tuple(dataclasses.replace(call, tokens=None) for call in episode.calls)
        assert loaded(tmp_path / "a.json", atif_text(episode)) == (dataclasses.replace(episode, calls=calls), ""), seed


def test_the_atif_package_accepts_any_export_and_finds_each_reply_once_with_its_ids():
    atif = pytest.importorskip("atif")
    for episode in map(random_episode, SEEDS):
        root = atif.Trajectory.model_validate_json(atif_text(episode))
        assert (root.extra["task"], root.extra["reward"]) == (episode.task, episode.reward)
        steps = [one for part in (root, *(root.subagent_trajectories or ())) for one in part.steps]
        replies = [one for one in steps if one.source == "agent" and not one.is_copied_context]
        assert sorted(one.extra["hs_jax"]["call"] for one in replies) == list(range(len(episode.calls)))
        for one in replies:
            call = episode.calls[index := one.extra["hs_jax"]["call"]]
            assert (one in root.steps) == (call.role == "main" and not call.dead)
            if call.tokens:
                assert one.metrics.prompt_token_ids + one.metrics.completion_token_ids == token_ids(
                    episode.calls, index
                )
                assert tuple(one.metrics.logprobs) == call.tokens.logprobs


def test_an_export_shows_a_compaction_and_the_results_that_no_request_holds():
    ask, use = Message("user", "Do it."), Message("assistant", "", tool_calls=(ToolCall("c", "bash", {}),))
    first, last = (Message("tool", text, tool_call_id="c") for text in ("first", "last"))
    calls = (
        Call(None, "main", (ask,), Reply(use)),
        Call(0, "summary", (first, Message("user", "Sum up.")), Reply(Message("assistant", "So far."))),
        Call(None, "main", (ask, Message("user", "So far.")), Reply(use)),
    )
    about = {"task": "t", "harness": "h", "step": 0, "rollout": 0, "seed": 0, "status": Status.TURN_LIMIT}
    document = json.loads(atif_text(Episode(**about, messages=(ask, use, first, use, last), calls=calls)))
    _, before, boundary, again, note, after = document["steps"]
    assert [one["observation"]["results"][0]["content"] for one in (before, after)] == ["first", "last"]
    assert (
        boundary["extra"].items() >= COMPACTED.items()
        and again.items() >= COPIED.items() > note.items() & COPIED.items()
    )
    [summary] = document["subagent_trajectories"]
    assert boundary["observation"]["results"] == [refer(trajectory_id=summary["trajectory_id"])]


def test_an_export_is_strict_json():
    episode = token_episode([token_call(None, [1], [2], logprobs=[-math.inf])], 1.0, task="half \ud83d")
    assert json.loads(atif_text(episode).encode(), parse_constant=pytest.fail)["extra"]["task"] == "half \ufffd"


def test_an_edited_export_is_read_as_it_stands(tmp_path):
    ask, reply = Message("user", "Secret."), Reply(Message("assistant", "Yes."))
    calls = (Call(None, "main", (ask,), reply), Call(0, "main", (ask,), reply))
    document = json.loads(atif_text(token_episode(calls, 0.0)))
    document["extra"]["reward"], document["steps"][:3] = 1, [step("user", "Open.")]
    episode, _ = loaded(tmp_path / "a.json", document)
    assert (episode.reward, said(episode)) == (1, [("main", "Open.", "Yes.")])


def test_an_old_trajectory_with_parts_and_results_without_ids(tmp_path):
    parts = [{"type": "text", "text": "Look."}, {"type": "image", "source": {"path": "a.png"}}]
    results = {"content": "for b"}, {"source_call_id": "a", "content": "for a"}, {"content": "Hurry."}
    ids = {"prompt_token_ids": [1], "completion_token_ids": [2], "logprobs": [-1.0]}
    acting = step("agent", "Hm.", *results, calls="ab", reasoning_content="Hm.", metrics=ids)
    episode, warnings = loaded(
        tmp_path / "a.json", trajectory(step("user", parts), acting, step("agent", "Done."), version=2)
    )
    first, second = episode.calls
    assert first.messages[0].content == "Look.\n[image omitted]" and "an image" in warnings and "a.json" in warnings
    assert (first.reply.message.reasoning, first.tokens) == ("", None)
    expected = [("tool", "b", "for b"), ("tool", "a", "for a"), ("user", "", "Hurry.")]
    assert [(one.role, one.tool_call_id, one.content) for one in second.messages] == expected


def test_continuations_and_summaries_in_other_files_are_one_episode_with_each_reply_once(tmp_path):
    ask, one = step("user", "Do it."), step("agent", "One.")
    boundary = step("system", "Summarised.", refer(trajectory_path="a-summary.json"), extra=COMPACTED)
    save(tmp_path / "t.json", trajectory(ask, one, boundary, continued_trajectory_ref="b-cont.json"))
    save(tmp_path / "a-summary.json", trajectory(ask | COPIED, one | COPIED, step("user", "Sum."), step("agent", "S.")))
    rest = ask | COPIED, step("agent", "Q?", **COPIED), step("user", "A.", **COPIED), step("agent", "Two.")
    save(tmp_path / "b-cont.json", trajectory(*rest, continued_trajectory_ref="u.json"))
    save(
        tmp_path / "u.json",
        trajectory(step("user", "More."), step("agent", "Three."), continued_trajectory_ref="u.json"),
    )
    assert said(loaded(tmp_path)[0]) == [
        ("main", "Do it.", "One."),
        ("summary", "Do it.", "One.", "Sum.", "S."),
        ("main", "Do it.", "Q?", "A.", "Two."),
        ("main", "Do it.", "Q?", "A.", "Two.", "More.", "Three."),
    ]


def test_sub_agents_scripted_steps_and_compactions_keep_their_contexts(tmp_path):
    side = {"extra": {"is_sidechain": True, "agent_id": "x"}}
    steps = step("user", "Do it."), step("agent", "One.", refer(trajectory_id="e")), step("user", "Help.", **side)
    steps += step("agent", "Helped.", **side), step("agent", "Script.", llm_call_count=0), step("agent", "Two.")
    steps += step("system", "Compacted.", extra=COMPACTED), step("user", "So far."), step("agent", "Three.")
    document = trajectory(*steps, subagent_trajectories=[trajectory(trajectory_id="e")])
    episode, warnings = loaded(tmp_path / "a.json", document)
    assert "compaction is not recorded" in warnings and said(episode) == [
        ("main", "Do it.", "One."),
        ("subagent", "Help.", "Helped."),
        ("main", "Do it.", "One.", "Script.", "Two."),
        ("main", "Do it.", "So far.", "Three."),
        ("subagent", "Do it.", "Done."),
    ]


@pytest.mark.parametrize("name", ["../other.json", "ABSOLUTE", "link.json", "gone.json", "s3://b/t.json", ".", "a\0"])
def test_a_reference_is_followed_only_within_its_folder(tmp_path, name):
    name = name.replace("ABSOLUTE", str(other := save(tmp_path / "other.json", trajectory())))
    steps = step("user", "Do it."), step("agent", "Mine.", refer(trajectory_path=name))
    file = save(tmp_path / "own/a.json", trajectory(*steps, continued_trajectory_ref=name))
    (tmp_path / "own/link.json").symlink_to(other)
    episode, warnings = loaded(file)
    assert said(episode) == [("main", "Do it.", "Mine.")] and f"same folder: {file}" in warnings


@pytest.mark.parametrize(
    ("rewards", "exception", "status", "reward"),
    [
        ({"reward": 0, "style": 1}, None, "completed", 0),
        ({"accuracy": 0.5}, None, "completed", 0.5),
        ({"a": 1, "b": 1}, None, "unrewarded", None),
        (None, None, "unrewarded", None),
        ({"reward": 1}, "AgentTimeoutError", "time_limit", 1),
        ({"reward": 0}, "ContextLengthExceededError", "token_limit", 0),
        ({"reward": 0}, "NonZeroAgentExitCodeError", "agent_crashed", 0),
        ({"reward": 0}, "ApiRateLimitError", "engine_error", None),
        (None, "RewardFileNotFoundError", "judge_error", None),
        (None, "EnvironmentStartTimeoutError", "sandbox_error", None),
        ({"reward": 0}, "CancelledError", "worker_error", None),
    ],
)
def test_a_trial_is_scored_by_its_result_however_it_is_named(tmp_path, rewards, exception, status, reward):
    folder = trial(tmp_path / "job/sort__x", rewards, exception)
    save(folder / "verifier/reward.txt", "0.25")
    save(tmp_path / "job/result.json", {"n_total_trials": 1})
    for path in (tmp_path, tmp_path / "job", folder, folder / "agent", folder / "agent/trajectory.json"):
        episode, _ = loaded(path)
        assert holds_atif(str(path)) and (episode.task, episode.status, episode.reward) == ("sort", status, reward)
        assert (exception or "") in episode.error and len(episode.calls) == 1


def test_a_job_with_unfinished_empty_and_staged_trials_of_two_models(tmp_path):
    (trial(tmp_path / "a__1") / "result.json").unlink()
    save(tmp_path / "a__1/verifier/reward.txt", "0.5\n")
    trial(tmp_path / "b__1", {"reward": 0}, "NonZeroAgentExitCodeError", document=False)
    stages = [{"step_name": "z"}, {"step_name": "y"}]
    trial(tmp_path / "b__2", {"reward": 1}, document=False, step_results=stages)
    for name in "yz":
        save(
            tmp_path / f"b__2/steps/{name}/agent/trajectory.json", trajectory(step("user", name), step("agent", "Ok."))
        )
    trial(tmp_path / "b__3", {"reward": 1}, model="n")
    save(tmp_path / "notes.json", {})
    imported = load_atif(str(tmp_path))
    assert [(one.task, one.harness, one.rollout, one.reward) for one in imported.episodes] == [
        ("a", "their-agent", 0, 0.5),
        ("b", "their-agent on m", 0, None),
        ("b", "their-agent on m", 1, 1),
        ("b", "their-agent on n", 0, 1),
    ]
    assert said(imported.episodes[2]) == [("main", "z", "Ok."), ("main", "y", "Ok.")]
    assert all(name in " ".join(imported.warnings) for name in ("a__1", "b__1", "notes.json"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (json.dumps(trajectory())[:-9], "not valid JSON"),
        ("", "not valid JSON"),
        (trajectory() | {"schema_version": "ATIF-v2.0"}, "schema_version"),
        (trajectory(step("robot", "Hi.")), "steps.0.source"),
        (trajectory(extra={"reward": "high"}), "reward"),
        (trajectory(extra={"reward": math.nan}), "reward"),
        (trajectory(extra={"hs_jax": {"format_version": 99}}), "Upgrade"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, complaint):
    save(tmp_path / "bad.json", text)
    with pytest.raises(UserError, match=rf"bad\.json.*{complaint}"):
        load_atif(str(tmp_path))
