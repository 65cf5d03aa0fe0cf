import json
from pathlib import Path

import pytest

from hs_jax.acting.rollout.episode import Environment, EpisodeSpec, run_episode
from hs_jax.acting.tasks.judge import EndpointJudge
from hs_jax.cli.main import main
from hs_jax.core.config import flatten, load_config
from hs_jax.core.design.sets import parse_set
from hs_jax.core.settings import JudgeSettings
from tests.support.endpoint import completion, serving
from tests.support.own_code import NO_SANDBOX, ROW, Script, play, problem
from tests.support.runs import flags
from tests.support.scripted import ScriptedEngine, settings_with

SHOP = Path(__file__).parents[3] / "docs/examples/shop.py"


def cancelling(order):
    def reply(request):
        [tool] = [tool for tool in request.tools if tool.description == "Cancel an open order."]
        return tool.name, {tool.parameters["required"][0]: order}

    return reply


@pytest.mark.parametrize(("order", "reward", "status"), [("B42", 1, "completed"), ("A17", 0, "turn_limit")])
async def test_the_shop_example_under_each_training_harness(order, reward, status):
    overrides = flatten(load_config(str(SHOP)).to_dict()) | NO_SANDBOX | {"rollout.max_turns": 4}
    for name in parse_set("train18,base+renamed"):
        episode = await play(overrides, Script("Which one?", cancelling(order), "Done."), name)
        assert (episode.reward, episode.status) == (reward, status), episode.error
        assert [message.content for message in episode.messages[2:4]] == ["Which one?", "It is order B42."]
        assert "obody can answer" not in episode.messages[0].content


async def test_a_conversation_is_one_sequence_in_which_only_the_replies_are_sampled(tmp_path, tiny_model):
    history = [("system", "Be kind."), ("user", "1+1?"), ("assistant", "2"), ("user", "2+3?")]
    row = {"prompt": [{"role": role, "content": text} for role, text in history], "answer": "5"}
    code = "def user(messages): return 'Sure?' * ([m['content'] for m in messages] == ['1+1?', '2', '2+3?', '4'])\n"
    s = settings_with(problem(tmp_path, code, [row], tasks__user="mine:user"))
    environment = Environment(s.tasks.train, tiny_model, True, s.tasks, s.harnesses, s.tools, s.rollout, s.sandbox)
    engine = ScriptedEngine(tiny_model, ["4", "5"])
    episode = await run_episode(EpisodeSpec("rows/row_00000", "S0T0O0C0W0", 1, 0, 0, environment), engine)
    assert episode.reward == 1 and [call.parent for call in episode.calls] == [None, 0]
    assert [engine.decode(call.tokens.sampled) for call in episode.calls] == ["4<|im_end|>", "5<|im_end|>"]
    seen = engine.decode(engine.prompts[-1])
    assert seen.count("<|im_start|>system") == 1 and "\n\nBe kind.<|im_end|>\n<|im_start|>user\n1+1?" in seen
    assert "<|im_start|>user\nSure?<|im_end|>" in seen


async def test_a_model_plays_the_user_and_only_it_knows_the_instruction(tmp_path, monkeypatch):
    monkeypatch.setenv("HS_JAX_CACHE", str(tmp_path))

    def answer(body):
        return completion(json.dumps({"message": "In euros.", "done": "5 euros" in body["messages"][1]["content"]}))

    overrides = problem(tmp_path, rows=[ROW | {"instruction": "You want euros."}], tasks__user="judge")
    with serving(answer) as (url, requests):
        episode = await play(overrides, Script("In what?", "5 euros"), judge=EndpointJudge(JudgeSettings(url, "m")))
    assert [message.content for message in episode.messages[1:]] == ["What is 2+3?", "In what?", "In euros.", "5 euros"]
    assert episode.reward == 1 and "You want euros." in requests[0]["messages"][0]["content"]
    assert (await play(overrides, Script("In what?"))).status == "judge_error"


async def test_without_a_prompt_the_user_speaks_first_and_keeps_the_instruction(tmp_path):
    code = "def user(messages, instruction): return 'What is 2+3?' * (len(messages) == 1)\n"
    overrides = problem(tmp_path, code, [{"instruction": "Secret.", "answer": "5"}], tasks__user="mine:user")
    episode = await play(overrides, Script("5"))
    assert episode.reward == 1 and [message.content for message in episode.messages[1:]] == ["What is 2+3?", "5"]


async def test_a_slow_user_costs_no_reward(tmp_path):
    code = "import asyncio\nasync def user(completion):\n    await asyncio.sleep(0.6)\n"
    overrides = problem(tmp_path, code, tasks__user="mine:user", rollout__max_seconds=0.5)
    assert (await play(overrides, Script("5"))).status == "completed"


async def test_a_reply_that_breaks_the_user_ends_the_conversation_and_is_scored(tmp_path):
    overrides = problem(tmp_path, "def user(completion):\n    return completion.split()[1]\n", tasks__user="mine:user")
    episode = await play(overrides, Script("4"))
    assert episode.reward == 0 and "IndexError" in episode.error and "mine.py, line 2" in episode.error


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks__user": "model"}, "Write judge or FILE.py:NAME"),
        ({"tasks__user": "judge"}, "set judge.url"),
        ({"tasks__user": "mine:picky"}, "picky takes wish"),
        ({"tasks__user": "mine:user", "harnesses__train": "mine:Own"}, "needs a built-in harness"),
    ],
)
def test_a_mistake_is_told_before_any_model_loads(tmp_path, capsys, overrides, message):
    code = "def user(): ...\ndef picky(wish): ...\nclass Own:\n    def run(self): ...\n"
    given = problem(tmp_path, code, [ROW | {"instruction": "."}], model__path="nano", **overrides)
    assert main(["train", *flags(given), f"--workdir={tmp_path}/run"]) == 2
    assert message in capsys.readouterr().err
