"""The trained ids are those that transformers gives for the same chat, under every template that trl ships."""

import os
import random
import re

import jinja2
import pytest

from hs_jax.acting.chat.chat_files import read_chat
from hs_jax.acting.chat.syntax.llama import LLAMA
from hs_jax.acting.chat.template import ChatTemplate
from hs_jax.acting.chat.tokenise import Deviation, Tokeniser
from hs_jax.core.trajectory.tree import path_to, token_ids
from tests.support.models import TEMPLATES
from tests.support.tokenizers import KINDS, tokenizer_for

QUICK = ["deepseek_r1_distill", "llama3_1", "mistral", "qwen3"]
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
WANTS_IMAGES = "idefics|llava|smolvlm(_training)?$"
REFUSES_SOME = r"gemma(_training)?$|mistral_v3|gptoss|inkling"  # A system message, or a reply in several messages.
CUTS_OR_DOUBLES_A_THOUGHT = "deepseek|laguna_v[34]|lfm2|olmo3_think|qwen3_8"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"path": "é"}}}


def random_chat(rng, thoughts, tools):
    def text():
        return rng.choice(["", "", " ", "\n"]) + " ".join(rng.choices(["A", "boat.", "so", "é", "a\n\nb", "<b"], k=3))

    def reply(**more):
        message, thought = {"role": "assistant", "content": text(), **more}, f"Hm{rng.randrange(99)}"
        if thoughts == "inline":
            message["content"] = f"<think>{thought}</think>{message['content']}"
        return message | dict.fromkeys(["reasoning_content", "reasoning", "thinking"] * (thoughts == "apart"), thought)

    messages = [{"role": "system", "content": text()}] * rng.randrange(2)
    for _ in range(2):
        messages.append({"role": "user", "content": text()})
        if tools:
            messages += [reply(tool_calls=[CALL]), {"role": "tool", "content": text(), "tool_call_id": CALL["id"]}]
        messages.append(reply())
    return messages


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.ci] * (n not in QUICK)) for n in NAMES])
def test_a_chat_has_the_ids_of_the_whole_template_and_loses_nothing(name):
    for kind in KINDS:
        tokenizer, rng = tokenizer_for(name, kind), random.Random(name + kind)
        if re.match(WANTS_IMAGES, name):
            with pytest.raises(jinja2.TemplateError):
                ChatTemplate(tokenizer, 4096, [tokenizer.eos_token_id], True)
            continue
        template = ChatTemplate(tokenizer, 4096, [tokenizer.eos_token_id], True)
        for thoughts, tools in [(None, None), ("inline", None), ("apart", None), (rng.choice([None, "apart"]), TOOLS)]:
            try:
                check(name, tokenizer, template, random_chat(rng, thoughts, tools), tools)
            except jinja2.TemplateError:
                assert re.match(REFUSES_SOME, name)


def check(name, tokenizer, template, messages, tools):
    tokeniser, chat = Tokeniser(template), read_chat({"messages": messages, "tools": tools}, "here", ())
    calls = tokeniser.chat(chat)
    # Where the template has no calls that we can read, or drops the text beside one, the reference is an export's.
    is_extended = Deviation.TOOLS in tokeniser.deviations or (tools and template.dialect.syntax is LLAMA)
    source = template.dialect.standalone()["default"] if is_extended else None

    def reference(count, ask):
        variables = {"enable_thinking": True, "date_string": "26 Jul 2024", "add_generation_prompt": ask}
        return tokenizer.apply_chat_template(messages[:count], tools, None, source, return_dict=False, **variables)

    assert len(calls) == sum(message["role"] == "assistant" for message in messages)
    for index, at in enumerate(chat.trained):
        ids, sampled = token_ids(calls, index), calls[index].tokens.sampled
        trained, thoughts = template.decode(sampled), re.findall(r"Hm\d+", str(messages[at]))
        assert [token in template.stop_ids for token in sampled] == [False] * (len(sampled) - 1) + [True]
        assert messages[at]["content"].rpartition("</think>")[2].strip() in trained
        assert all(thought in trained for thought in thoughts) or Deviation.THOUGHT in tokeniser.deviations
        leaf = max(last for last in range(len(calls)) if index in path_to(calls, last))
        whole, prompt = reference(chat.trained[leaf] + 1, False), reference(at, True)
        if shared(ids, whole) < min(len(ids), len(whole)):
            assert re.match(CUTS_OR_DOUBLES_A_THOUGHT if "Hm" in str(messages) else "mistral_v2", name)
            continue
        assert len(whole) >= len(ids) - 1, "only GLM's end token may be added"
        if index == leaf or shared(prompt, ids) > len(prompt) - 5:  # Or only its own prompt has an earlier thought.
            assert len(ids) - len(sampled) == shared(prompt, ids), "all after the prompt is trained, and none of it"
    if "Hm" not in str(messages) and name != "mistral_v2":
        assert len(path_to(calls, len(calls) - 1)) == len(calls), "a chat that loses nothing is one path"


def shared(first, second):
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are no paths)
