"""A folder that we wrote prompts, stops and tokenises under transformers as the model does in a run."""

import json

import pytest
import transformers

from hs_jax.acting.chat.dialect import as_json
from hs_jax.acting.chat.openai_format import tool_to_wire
from hs_jax.acting.chat.parsing import parse_reply
from hs_jax.acting.chat.standalone import write_chat_files
from hs_jax.acting.chat.template import load_template
from hs_jax.core.files.models import copy_description
from hs_jax.core.trajectory.messages import Message, ToolCall, ToolSpec
from tests.support.models import real_template
from tests.support.tokenizers import tokenizer_for

TOOL = ToolSpec("look", "Look at a café.", {"type": "object", "properties": {"path": {"type": "string"}}})
CALLS = (ToolCall("a", "look", {"path": "é"}), ToolCall("b", "look", {}))
CHAT = [
    Message("system", "Be brief."),
    Message("user", "What is there?"),
    Message("assistant", "Both.", tool_calls=CALLS),
    *(Message("tool", "a boat", tool_call_id=call.id) for call in CALLS),
    Message("user", "Go on"),
]


def exported(tmp_path, name, thinking=True, named=None, generation=None):
    model, out, tokenizer = tmp_path / "model", tmp_path / "out", tokenizer_for(name)
    tokenizer.chat_template = named or tokenizer.chat_template
    tokenizer.save_pretrained(model)
    (model / "config.json").write_text('{"max_position_embeddings": 4096, "eos_token_id": null}')
    if generation:
        (model / "generation_config.json").write_text(json.dumps(generation))
    copy_description(model, out)
    write_chat_files(template := load_template(model, thinking), out)
    return template, out


def assert_prompts_alike(template, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for messages, tools in [(CHAT[1:2], []), (CHAT[:2], [TOOL]), (CHAT, [TOOL])]:
        given = [as_json(message) for message in messages], [tool_to_wire(tool) for tool in tools] or None
        theirs = tokenizer.apply_chat_template(*given, add_generation_prompt=True, return_dict=False)
        assert theirs == template.opening(messages, tools)
    assert all(text in tokenizer.decode(theirs) for text in ("Look at a café.", "Both.", "a boat"))
    calls = parse_reply(tokenizer.decode(theirs).partition("Both.")[2], syntax=template.dialect.syntax).calls
    assert calls == [(call.name, call.arguments) for call in CALLS]


@pytest.mark.parametrize(
    ("name", "thinking"),
    [("smollm2", True), ("llama3_2", True), ("mistral", True), ("qwen3", False), ("qwen3_5_nothink", True)],
)
def test_prompts_and_stops_are_those_of_the_run_also_after_a_second_export(tmp_path, name, thinking):
    template, out = exported(tmp_path, name, thinking)
    assert_prompts_alike(template, out)
    assert set(transformers.GenerationConfig.from_pretrained(out).eos_token_id) == template.stop_ids
    copy_description(out, again := tmp_path / "again")
    write_chat_files(load_template(out, thinking), again)
    assert all(file.read_bytes() == (again / file.name).read_bytes() for file in out.iterdir())


@pytest.mark.parametrize("tool_use", ["qwen2_5", "llama3_1"])
def test_named_templates_go_along(tmp_path, tool_use):
    named = {"default": real_template("smollm2"), "tool_use": real_template(tool_use)}
    assert_prompts_alike(*exported(tmp_path, "qwen2_5", named=named))


def test_a_template_that_needs_nothing_stays_and_so_do_other_settings(tmp_path):
    template, out = exported(tmp_path, "qwen3", generation={"stop_strings": ["."], "max_new_tokens": 9})
    assert (out / "chat_template.jinja").read_text() == real_template("qwen3")
    generation = json.loads((out / "generation_config.json").read_text())
    assert generation == {"max_new_tokens": 9, "eos_token_id": sorted(template.stop_ids)}
