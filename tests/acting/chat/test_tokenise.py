import dataclasses
import json

import jinja2
import pytest
import transformers

from hs_jax.acting.chat.chat_files import read_chat
from hs_jax.acting.chat.parsing import ParsedReply
from hs_jax.acting.chat.template import ChatTemplate, load_template
from hs_jax.acting.chat.tokenise import Deviation, Tokeniser
from hs_jax.core.errors import UserError
from hs_jax.core.files.models import NANO
from hs_jax.core.trajectory.messages import Message, Reply
from hs_jax.core.trajectory.tree import Call, token_ids
from tests.support.models import real_template, write_model
from tests.support.scripted import END, bash, play
from tests.support.tasks import write_task
from tests.support.tokenizers import KINDS, tokenizer_for

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": {"type": "object"}}}]
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {"path": "é"}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is there?"},
    {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "a boat", "tool_call_id": "a"},
    {"role": "assistant", "content": "A boat.", "reasoning_content": "So."},
]


USER = MESSAGES[1]


def chat_of(messages, **more):
    return read_chat({"messages": messages, "tools": TOOLS} | more, "here", ())


def answer(content, **more):
    return chat_of([USER, {"role": "assistant", "content": content, **more}], tools=None)


def template_of(tokenizer, thinking=True):
    return ChatTemplate(tokenizer, 4096, [tokenizer.eos_token_id], thinking)


def trained_text(template, chat):
    tokeniser = Tokeniser(template)
    return [template.decode(call.tokens.sampled) for call in tokeniser.chat(chat)], tokeniser.deviations


@pytest.mark.parametrize("name", ["qwen3_instruct_2507", "qwen3", "qwen3_thinking_2507"])
def test_a_chat_gets_the_ids_of_the_whole_template(tmp_path, name):
    template = load_template(write_model(tmp_path, chat_template=name))
    calls = Tokeniser(template).chat(chat_of(MESSAGES))
    whole = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(MESSAGES, TOOLS, return_dict=False)
    assert token_ids(calls, 1) == whole[:-1]
    assert template.decode(calls[1].tokens.sampled).endswith(f"A boat.{END}")
    assert "boat" not in template.decode(calls[0].tokens.sampled)


async def test_an_episode_gets_back_the_ids_that_it_was_sampled_with(tiny_model, template, tmp_path, bubblewrap):
    script = [*(bash(f"echo {n}") for n in range(5)), "A summary.", "a b c " * 99, "Done."]
    episode = await play(tiny_model, write_task(tmp_path / "t"), script, "S1T0O2C2W2", {"rollout.max_new_tokens": 80})
    assert [(call.role, call.reply.truncated) for call in episode.calls[5:7]] == [("summary", False), ("main", True)]
    again = Tokeniser(template).episode([dataclasses.replace(call, tokens=None) for call in episode.calls])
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
    assert chat_of(other, tools=bare) == chat_of(MESSAGES)


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"loss": False}, {"train": False}, {"step_loss_mask": 0}, {"masked": True}]
)
def test_a_reply_that_is_switched_off_is_context_only(template, flag):
    (call,) = Tokeniser(template).chat(chat_of([*MESSAGES[:2], MESSAGES[2] | flag, *MESSAGES[3:]]))
    assert template.decode(call.tokens.sampled) == f"A boat.{END}" and "Let me see." in template.decode(
        call.tokens.context
    )


def test_keys_that_change_nothing_are_named():
    chat = chat_of([USER | {"loss": True, "name": None}, MESSAGES[4] | {"name": "Al", "loss": 1}], system="Be brief.")
    assert chat.unused_keys == {"loss (user)", "name (assistant)", "system"}


def test_roles_in_other_spellings():
    roles = ["SYSTEM", "User", "Assistant ", "function", "gpt"]
    assert chat_of([m | {"role": role} for m, role in zip(MESSAGES, roles, strict=True)]) == chat_of(MESSAGES)


@pytest.mark.parametrize("empty", [None, ""])
@pytest.mark.parametrize("key", ["reasoning", "thinking"])
def test_a_thought_beside_an_empty_field_is_read(key, empty):
    assert answer("b", reasoning_content=empty, **{key: "a"}).messages[1].reasoning == "a"


def test_rows_that_datasets_padded_are_the_rows_that_were_written(tmp_path):
    import datasets

    def row(name, properties, *arguments):
        parameters = {"type": "object", "properties": properties}
        calls = [{"type": "function", "function": {"name": name, "arguments": given}} for given in arguments]
        tool = {"type": "function", "function": {"name": name, "parameters": parameters}}
        return {"messages": [USER, {"role": "assistant", "content": "", "tool_calls": calls}], "tools": [tool]}

    optional = {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None}
    look = {"path": {"type": "string", "default": "."}, "limit": {"type": "integer"}, "x": {"type": "object"}}
    rows = [
        row("look", look, {"path": "x"}, {"limit": 3, "x": {"deep": 1}}, {}),
        row("find", {"term": {"type": "string"}, "path": {"type": "string"}}, {"term": "y", "x": {"other": 2}}),
        row("wait", {"limit": {"type": "number"}, "until": optional}, {"limit": 1.5}, {"until": 2}),
    ]
    rows.append(row("set", {"value": optional}, {"value": None}))
    rows[-1]["tools"][0]["function"]["parameters"]["required"] = ["value"]
    datasets.Dataset.from_list(rows).to_json(tmp_path / "rows.jsonl")
    saved = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert saved[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["term"] is None
    for padded, written in zip(saved, rows, strict=True):
        assert read_chat(padded, "here", ()) == read_chat(written, "here", ())
    assert repr(read_chat(saved[0], "here", ()).messages[1].tool_calls[1].arguments["limit"]) == "3"

    listed_apart = read_chat(saved[3] | {"tools": None}, "here", tuple(rows[3]["tools"]))
    assert listed_apart.messages[1].tool_calls[0].arguments == {"value": None} and listed_apart.lost_nulls


def test_a_null_that_was_written_stays():
    call = {"name": "look", "arguments": {"path": None}}
    tool = {"name": "look", "strict": None, "parameters": {"properties": {"path": {"type": "string", "default": None}}}}
    chat = chat_of([USER, {"role": "assistant", "tool_calls": [call]}], tools=[tool])
    assert (chat.messages[1].tool_calls[0].arguments, chat.tools[0]["function"]) == ({"path": None}, tool)


def test_tools_keep_their_own_keys_unless_the_template_needs_more(tiny_model, template):
    tools = [{"function": {"strict": True, "name": "look"}, "type": "function"}]
    calls = Tokeniser(template).chat(chat_of([USER, MESSAGES[4]], tools=tools))
    assert json.dumps(tools[0]) in template.decode(calls[0].tokens.context)
    nano = load_template(NANO)
    assert "look(): " in nano.decode(Tokeniser(nano).chat(chat_of([USER, MESSAGES[4]], tools=tools))[0].tokens.context)


def test_a_token_that_frames_a_turn_stays_text_in_a_reply(template):
    tokeniser = Tokeniser(template)
    (call,) = tokeniser.chat(answer(f"a{END}<|im_start|>b"))
    assert template.decode(call.tokens.sampled) == f"a{END}<|im_start|>b{END}" and max(call.tokens.sampled[:-1]) < 1000
    assert tokeniser.deviations == {Deviation.CONTROL}


@pytest.mark.parametrize(("tag", "special"), [("<verdict>", False), ("<verdict>", True), ("<|verdict|>", True)])
def test_a_token_that_the_user_added_is_one_id(tag, special):
    tokenizer = tokenizer_for("qwen3_instruct_2507")
    tokenizer.add_tokens([tag], special_tokens=special)
    template, token = template_of(tokenizer), tokenizer.convert_tokens_to_ids(tag)
    assert Tokeniser(template).chat(answer(f"{tag}yes"))[0].tokens.sampled[0] == token
    assert (token in template.opening([Message("user", f"Say {tag}")], ())) != special


@pytest.mark.parametrize("name", ["llama3_1", "smollm2"])
def test_a_template_without_thinking_trains_one_in_the_text_and_counts_one_apart(name):
    template = template_of(tokenizer_for(name))
    (inline,), deviations = trained_text(template, answer("<think>a</think>b"))
    assert inline.startswith("<think>a</think>b<|") and not deviations
    (apart,), deviations = trained_text(template, answer("b", reasoning_content="a"))
    assert apart.startswith("b<|") and deviations == {Deviation.THOUGHT}


def test_without_thinking_a_thought_is_left_out_and_counted():
    template = template_of(tokenizer_for("qwen3"), thinking=False)
    assert trained_text(template, answer("<think>a</think>b")) == ([f"b{END}"], {Deviation.THOUGHT})


@pytest.mark.parametrize("reply", [{"content": "<think>\na\n</think>\n\nb"}, {"content": "b", "reasoning": "a"}])
def test_a_thought_that_the_prompt_opens_is_trained_though_the_template_would_cut_it(reply):
    template = template_of(tokenizer_for("deepseek_r1_distill"))
    (call,) = Tokeniser(template).chat(answer(**reply))
    assert list(call.tokens.context) == template.opening([Message(**USER)], ())
    assert template.parse(call.tokens.context, call.tokens.sampled, ()) == ParsedReply("b", "a", [], 0)


@pytest.mark.parametrize("thought", ["So.", "e", "think"])
def test_an_earlier_thought_is_trained_although_its_words_are_in_the_text_without_it(thought):
    reply = {"role": "assistant", "content": "So.", "reasoning": thought}
    texts, _ = trained_text(template_of(tokenizer_for("qwen3")), chat_of([USER, reply] * 2, tools=None))
    assert texts == [f"<think>\n{thought}\n</think>\n\nSo.{END}"] * 2


def test_what_a_template_leaves_out_is_counted():
    twice = [MESSAGES[0], {"role": "system", "content": "Be kind."}, USER, {"role": "assistant", "content": "b"}]
    template = template_of(tokenizer_for("deepseek_r1_distill"))  # It keeps only the last system message.
    assert trained_text(template, chat_of(twice, tools=None))[1] == {Deviation.MESSAGE}
    assert trained_text(template, chat_of([twice[3], *twice[2:]], tools=None))[1] == {Deviation.FIRST_REPLY}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["smollm2", "mistral", "phi3"])
def test_an_episode_has_the_ids_of_the_whole_chat(name, kind):
    tokenizer, asked, said = tokenizer_for(name, kind), Message(**USER), Message("assistant", "A boat.")
    calls = Tokeniser(template_of(tokenizer)).episode([Call(at, "main", (asked,), Reply(said)) for at in (None, 0)])
    whole = tokenizer.apply_chat_template([USER, {"role": "assistant", "content": "A boat."}] * 2, return_dict=False)
    assert calls[1].parent == 0 and token_ids(calls, 1) == whole[: len(token_ids(calls, 1))]
    assert "A boat." in tokenizer.decode(calls[1].tokens.sampled)


def test_the_template_named_tool_use_serves_when_there_are_tools():
    tokenizer = tokenizer_for("qwen2_5")
    tokenizer.chat_template = {"default": real_template("smollm2"), "tool_use": real_template("qwen2_5")}
    template, plain = template_of(tokenizer), [USER, {"role": "assistant", "content": "b"}]
    for messages, tools in ((MESSAGES, TOOLS), (plain, None)):
        calls = Tokeniser(template).chat(chat_of(messages, tools=tools))
        assert (
            token_ids(calls, len(calls) - 1) == tokenizer.apply_chat_template(messages, tools, return_dict=False)[:-1]
        )
    with pytest.raises(jinja2.TemplateError, match="leaves out a tool call"):
        Tokeniser(template).chat(chat_of(MESSAGES, tools=None))
    in_a_run = template.continuation([tokenizer.convert_tokens_to_ids(END)], [Message("tool", "a boat")], True)
    assert "<tool_response>\na boat" in template.decode(in_a_run)


def test_tags_that_a_sentencepiece_tokenizer_normalises_keep_their_spaces():
    tokenizer = tokenizer_for("smollm2", "legacy")
    tokenizer.add_tokens(["<|asks|>", "<|says|>"])
    tokenizer.chat_template = "{% for m in messages %}<|asks|> {{ m.content }}</s>{% endfor %}"
    expected = tokenizer.apply_chat_template([USER], return_dict=False)
    assert template_of(tokenizer).opening([Message(**USER)], ()) == expected


def test_a_call_in_the_text_is_trained_once(template):
    text = 'Let me see.\n<tool_call>\n{"name": "look", "arguments": {"path": "é"}}\n</tool_call>'
    forms = [answer(text), answer(text, tool_calls=[CALL]), answer("Let me see.", tool_calls=[CALL])]
    assert len({Tokeniser(template).chat(form)[0].tokens for form in forms}) == 1


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        (MESSAGES[:2], "no assistant reply"),
        ([{"role": "robot", "content": ""}], r"messages\.0\.role"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "only text"),
        ([USER, {"role": "assistant", "content": [{"type": "thinking", "text": "Hm"}]}], "only text"),
        ([USER, MESSAGES[4] | {"loss_weight": 0.5}], "whole or not at all"),
    ],
)
def test_what_is_no_chat_is_explained(messages, problem):
    with pytest.raises(UserError, match=f"here.*{problem}"):
        chat_of(messages)
