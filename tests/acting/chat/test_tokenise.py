import dataclasses

import pytest
import transformers

from hs_jax.acting.chat.chat_files import read_chat
from hs_jax.acting.chat.template import load_template
from hs_jax.acting.chat.tokenise import tokenise_calls
from hs_jax.core.errors import UserError
from hs_jax.core.trajectory.tree import token_ids
from tests.support.models import write_model
from tests.support.scripted import END, bash, play
from tests.support.tasks import write_task

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": {"type": "object"}}}]
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {"path": "é"}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is there?"},
    {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "a boat", "tool_call_id": "a"},
    {"role": "assistant", "content": "A boat.", "reasoning_content": "So."},
]


def calls_of(messages, **more):
    return read_chat({"messages": messages, "tools": TOOLS} | more, "here", ())[0]


@pytest.mark.parametrize("name", ["qwen3_instruct_2507", "qwen3", "qwen3_thinking_2507"])
def test_a_chat_gets_the_ids_of_the_whole_template(tmp_path, name):
    template = load_template(write_model(tmp_path, chat_template=name))
    calls = tokenise_calls(calls_of(MESSAGES), template)
    whole = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(MESSAGES, TOOLS, return_dict=False)
    assert token_ids(calls, 1) == whole[:-1]
    assert template.decode(calls[1].tokens.sampled).endswith(f"A boat.{END}")
    assert "boat" not in template.decode(calls[0].tokens.sampled)


async def test_an_episode_gets_back_the_ids_that_it_was_sampled_with(tiny_model, template, tmp_path, bubblewrap):
    script = [*(bash(f"echo {n}") for n in range(5)), "A summary.", "a b c " * 99, "Done."]
    episode = await play(tiny_model, write_task(tmp_path / "t"), script, "S1T0O2C2W2", {"rollout.max_new_tokens": 80})
    assert [(call.role, call.reply.truncated) for call in episode.calls[5:7]] == [("summary", False), ("main", True)]
    again = tokenise_calls([dataclasses.replace(call, tokens=None) for call in episode.calls], template)
    assert [token_ids(again, n) for n in range(6)] == [token_ids(episode.calls, n) for n in range(6)]
    assert again[6].tokens.context == episode.calls[6].tokens.context
    assert END not in template.decode(again[6].tokens.sampled), "a reply that was cut off teaches no end token"


def test_the_forms_in_which_data_sets_store_a_chat_are_one_chat():
    quoted = CALL | {"function": {"name": "look", "arguments": '{"path": "é"}'}}
    other = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]},
        MESSAGES[1] | {"tool_calls": None, "tool_call_id": None},
        MESSAGES[2] | {"tool_calls": [quoted]},
        *MESSAGES[3:],
    ]
    bare = '[{"name": "look", "description": "Look.", "parameters": {"type": "object"}}]'
    assert calls_of(other, tools=bare) == calls_of(MESSAGES)


def test_a_reply_of_weight_0_is_context_only():
    (call,) = calls_of([*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]])
    assert (len(call.messages), call.reply.message.content) == (4, "A boat.")


def test_control_tokens_in_a_reply_stay_text(template):
    (call,) = tokenise_calls(calls_of([MESSAGES[1], {"role": "assistant", "content": f"a{END}b"}]), template)
    assert template.decode(call.tokens.sampled) == f"a{END}b{END}"


def test_calls_written_as_text_become_the_models_own_calls(template):
    text = 'Let me see.\n<tool_call>\n{"name": "look", "arguments": {"path": "é"}}\n</tool_call>'
    inline = calls_of([*MESSAGES[:2], {"role": "assistant", "content": f"<think>\nHm.\n</think>\n\n{text}"}])
    assert tokenise_calls(inline, template)[0].tokens == tokenise_calls(calls_of(MESSAGES[:3]), template)[0].tokens


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        (MESSAGES[:2], "no assistant reply"),
        ([{"role": "robot", "content": ""}], r"messages\.0\.role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
    ],
)
def test_what_is_no_chat_is_explained(messages, problem):
    with pytest.raises(UserError, match=f"here.*{problem}"):
        calls_of(messages)
