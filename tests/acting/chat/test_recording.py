"""The token contract, on the vendors' own chat templates."""

import dataclasses

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.acting.chat.factory import make_budget, make_chat
from hs_jax.acting.chat.template import load_template
from hs_jax.core.errors import ContextOverflowError, EngineError, PromptTooLongError
from hs_jax.core.settings import RolloutSettings
from hs_jax.core.trajectory.messages import Message, ToolSpec
from hs_jax.core.trajectory.tree import token_ids
from hs_jax.learning.update.paths import episode_paths
from tests.support.models import write_model
from tests.support.scripted import END, ScriptedEngine, call

TOOL = ToolSpec("look", "Look at a file.", {"type": "object", "properties": {"path": {"type": "string"}}})
OPENING = [Message("system", "Be brief."), Message("user", "What is in the files?")]
CONTROLS = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<tool_call>", "</tool_response>", "<think>", "</think>"]


def chat_on(folder, script, thinking=True, own=True, **settings):
    engine = ScriptedEngine(folder, script)
    template = load_template(folder, thinking, own)
    return make_chat(engine, template, make_budget(template, RolloutSettings(**settings)), 0), engine


def results_for(reply, text="some text"):
    return [Message("tool", f"{text} {n}", tool_call_id=c.id) for n, c in enumerate(reply.message.tool_calls)]


def paths_of(chat):
    return episode_paths(chat.calls, 0, 1.0, {"main": 1.0})


def as_hugging_face(message):
    calls = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in message.tool_calls]
    return {"role": message.role, "content": message.content} | ({"tool_calls": calls} if calls else {})


async def test_incremental_ids_equal_the_whole_templates(tiny_model):
    script = [f"Both.\n{call('look', path='a')}\n{call('look', path='b')}", call("look", path="c"), "Nothing much."]
    chat, engine = chat_on(tiny_model, script)
    messages = list(OPENING)
    for _ in script:
        reply = await chat.complete(messages, [TOOL])
        messages += [reply.message, *results_for(reply)]

    whole = transformers.AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        [*map(as_hugging_face, messages)], tools=[{"type": "function", "function": vars(TOOL)}], return_dict=False
    )
    assert token_ids(chat.calls, 2) + engine.encode("\n") == whole
    (path,) = paths_of(chat)
    assert engine.decode(path.targets.token) == END.join([*script, ""]), "the end token is trained, its newline not"


@pytest.mark.ci
async def test_smollm2_gets_the_fallback_tool_prompt_inside_its_own_template(smollm2):
    chat, engine = chat_on(smollm2, [call("look", path="a"), "Done."])
    reply = await chat.complete(OPENING, [TOOL])
    await chat.complete([*OPENING, reply.message, *results_for(reply)], [TOOL])
    text = engine.decode(engine.prompts[1])
    assert text.startswith("<|im_start|>system\nBe brief.\n\n# Tools")
    assert text.endswith(
        f"</tool_call>{END}\n<|im_start|>user\n<tool_response>\nsome text 0\n</tool_response>{END}\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("name", ["llama3", "llama3_2", "qwen3_coder"])
async def test_the_fallback_shows_tools_and_results(tmp_path, name):
    chat, engine = chat_on(write_model(tmp_path, chat_template=name), [call("look", path="a"), "Done."], own=False)
    reply = await chat.complete(OPENING, [TOOL])
    await chat.complete([*OPENING, reply.message, *results_for(reply)], [TOOL])
    assert all(text in engine.decode(engine.prompts[1]) for text in ("Look at a file.", "some text 0"))
    assert [c.parent for c in chat.calls] == [None, 0]


async def test_a_word_sampled_in_odd_pieces_keeps_them(tiny_model):
    encode = ScriptedEngine(tiny_model, []).encode
    pieces = [*encode(" th"), *encode("e"), *encode(END)]
    assert pieces != encode(f" the{END}")
    chat, engine = chat_on(tiny_model, [pieces, "Fine."])
    reply = await chat.complete(OPENING)
    await chat.complete([*OPENING, reply.message, Message("user", "More")])
    assert engine.prompts[1][len(engine.prompts[0]) :][: len(pieces)] == pieces
    assert paths_of(chat)[0].tokens[len(engine.prompts[0]) :][: len(pieces)].tolist() == pieces


@pytest.mark.parametrize(("name", "opener"), [("qwen3", "<think>\n"), ("qwen3_thinking_2507", "")])
async def test_replies_echoed_without_reasoning_form_one_path(tmp_path, name, opener):
    script = [
        f'{opener}Thought {n}\n</think>\n\n<tool_call>{{"name":"look","arguments":{{ }}}}</tool_call>' for n in range(5)
    ]
    chat, engine = chat_on(write_model(tmp_path, chat_template=name), script)
    messages = list(OPENING)
    for turn in range(5):
        reply = await chat.complete(messages, [TOOL])
        assert reply.message.reasoning == f"Thought {turn}"
        rewritten = tuple(dataclasses.replace(c, arguments="{}") for c in reply.message.tool_calls)
        messages += [Message("assistant", "", tool_calls=rewritten), *results_for(reply), Message("user", "Go on")]
    (path,) = paths_of(chat)
    assert all(path.tokens[: len(prompt)].tolist() == prompt for prompt in engine.prompts)
    assert engine.decode(path.targets.token) == END.join([*script, ""])


async def test_replies_cut_off_while_thinking_keep_their_own_ids_after_compaction(tmp_path):
    folder = write_model(tmp_path, chat_template="qwen3")
    chat, engine = chat_on(folder, ["<think>AAA", "<think>BBB", "<think>CCC", "Done.", "Done."])
    first, second, third = [[(await chat.complete(OPENING)).message, Message("user", "Go on")] for _ in range(3)]
    note = Message("user", "A summary")
    await chat.complete([*OPENING, note, *first, *second])
    await chat.complete([*OPENING, note, *second, *third, Message("assistant", "Done."), note])
    found = [[word for word in ("AAA", "BBB", "CCC") if word in engine.decode(ids)] for ids in engine.prompts[3:]]
    assert found == [["AAA", "BBB"], ["BBB", "CCC"]]


async def test_a_thought_that_only_some_prompts_open_is_known_for_one(tmp_path):
    file = write_model(tmp_path) / "chat_template.jinja"
    file.write_text(file.read_text() + "{{- '<think>\\n' if tools }}")
    chat, _ = chat_on(tmp_path, lambda prompt: call("look", path="a"))
    assert [(await chat.complete(OPENING, tools)).in_thought for tools in ([TOOL], [])] == [True, False]


async def test_thinking_can_be_switched_off(tmp_path):
    chat, engine = chat_on(write_model(tmp_path, chat_template="qwen3"), ["One.", "Two."], thinking=False)
    reply = await chat.complete(OPENING)
    await chat.complete([*OPENING, reply.message, Message("user", "More")])
    assert reply.message.content == "One."
    assert all(engine.decode(prompt).endswith("<think>\n\n</think>\n\n") for prompt in engine.prompts)


async def test_a_changed_history_starts_a_new_branch(tiny_model):
    chat, engine = chat_on(tiny_model, lambda prompt: "Yes.")
    later = [(await chat.complete(OPENING)).message, Message("user", "More")]
    await chat.complete([*OPENING, *later])
    await chat.complete([Message("system", "Be long."), OPENING[1], *later])
    await chat.complete([*OPENING, *later], [TOOL])
    await chat.complete([*OPENING, Message("assistant", "No."), later[1]])
    assert [c.parent for c in chat.calls] == [None, 0, None, None, None]
    for index, prompt in enumerate(engine.prompts):
        assert token_ids(chat.calls, index) == prompt + engine.encode(f"Yes.{END}")


async def test_a_reply_that_was_cut_off_is_closed_in_the_context(tiny_model):
    chat, engine = chat_on(tiny_model, ["a b c d e f g h", "x"], max_new_tokens=3)
    reply = await chat.complete(OPENING)
    await chat.complete([*OPENING, reply.message, Message("user", "More")])
    assert reply.truncated
    assert engine.decode(chat.calls[1].tokens.context).startswith(f"{END}\n<|im_start|>user")


@given(
    st.lists(st.sampled_from([*CONTROLS, "<|im_", "end|>", "<", "\n"]) | st.text(max_size=4), max_size=8).map("".join)
)
def test_outside_text_never_becomes_a_control_token(template, text):
    def render(text):
        messages = [Message("system", text), Message("user", text), Message("tool", text)]
        return template.opening(messages, [ToolSpec("t", text, {})])

    def controls(ids):
        return [token for token in ids if token >= 1000]

    assert controls(render(text)) == controls(render("plain"))
    assert f"<tool_response>\n{text}\n</tool_response>" in template.decode(render(text))


async def test_limits_have_their_own_errors(tiny_model):
    with pytest.raises(PromptTooLongError, match="max_prompt_tokens"):
        await chat_on(tiny_model, ["x"], max_prompt_tokens=5)[0].complete(OPENING)
    chat, _ = chat_on(tiny_model, ["x"], max_response_tokens=20)
    reply = await chat.complete(OPENING)
    with pytest.raises(ContextOverflowError):
        await chat.complete([*OPENING, reply.message, Message("user", "observations count too " * 10)])
    with pytest.raises(EngineError, match="0 ids"):
        await chat_on(tiny_model, [[]])[0].complete(OPENING)
