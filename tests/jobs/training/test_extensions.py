import dataclasses
from pathlib import Path

import pytest

import hs_jax
from hs_jax.acting.rollout.episode import run_episode
from tests.support.runs import metrics
from tests.support.scripted import ScriptedEngine, bash, call, episode_spec, observations, play
from tests.support.tasks import write_task

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples" / "extensions.py"


async def test_a_users_suite_grader_tool_and_component_work_together(tiny_model, bubblewrap):
    overrides = {"tools.extra": f"{EXAMPLES}:WordCount", "harnesses.components": f"{EXAMPLES}:house_rule"}
    spec = episode_spec(tiny_model, Path(f"{EXAMPLES}:Counting:3"), overrides=overrides)
    script = [call("word_count", path="text.txt"), bash("echo 3 > answer.txt"), "Done."]
    episode = await run_episode(dataclasses.replace(spec, task="counting/3"), ScriptedEngine(tiny_model, script))
    assert (episode.reward, observations(episode)[0]) == (1, "3")
    assert episode.messages[0].content.endswith("Never delete a file.")


async def test_a_users_harness_is_recorded(tiny_model, tmp_path, bubblewrap):
    episode = await play(tiny_model, write_task(tmp_path / "task"), ["echo 42 > answer.txt"], f"{EXAMPLES}:OneShot")
    assert (episode.reward, len(episode.calls), len(episode.messages)) == (1, 1, 2)


@pytest.mark.ci
def test_a_users_scheduler_keeps_its_state_over_a_resume(train, tmp_path):
    changes = {"schedule.plugin": f"{EXAMPLES}:WorstFirst", "harnesses.train": f"{EXAMPLES}:OneShot,base"}
    for steps in (1, 2):
        train(tmp_path, changes | {"train.steps": steps})
    assert [list(row["harnesses"]) for row in metrics(tmp_path)] == [[f"{EXAMPLES}:OneShot"], ["S0T0O0C0W0"]]


def test_a_users_engine_chat_and_sandbox_are_used(train, tmp_path):
    plugins = {"engine.plugin": "EchoEngine", "sandbox.plugin": "MarkedSandbox", "rollout.chat": "PoliteChat"}
    changes = {key: f"tests.support.plugins:{name}" for key, name in plugins.items()}
    train(tmp_path, changes | {"harnesses.train": "base", "train.steps": 1, "rollout.max_new_tokens": 99})
    episode = next(hs_jax.read_episodes(tmp_path))
    assert observations(episode) == ["my sandbox"]
    assert episode.calls[0].messages[0].content.startswith("Please.")
