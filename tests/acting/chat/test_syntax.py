"""Each model's own tool calls, on the vendors' templates."""

import dataclasses
import functools
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.acting.chat.chat_files import read_chat
from hs_jax.acting.chat.dialect import HELLO, as_json
from hs_jax.acting.chat.factory import make_budget, make_chat
from hs_jax.acting.chat.openai_format import tool_to_wire
from hs_jax.acting.chat.parsing import parse_reply
from hs_jax.acting.chat.syntax.llama import LLAMA
from hs_jax.acting.chat.syntax.xml import XML
from hs_jax.acting.chat.template import ChatTemplate
from hs_jax.acting.chat.tokenise import Deviation, Tokeniser
from hs_jax.core.protocols import Sample
from hs_jax.core.settings import RolloutSettings
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec
from hs_jax.core.trajectory.tree import Call, token_ids
from tests.support.models import TEMPLATES
from tests.support.scripted import call, xml_call
from tests.support.tokenizers import tokenizer_for

OWN = {"xml": "qwen3_[568]|qwen3_coder|nemotron_3", "llama": "llama3_[12](_training)?$"}
QUICK = ["qwen3_5_think", "qwen3_coder", "llama3_1", "qwen2_5", "mistral"]
NAMES = [path.stem for path in TEMPLATES.glob("*.jinja") if re.match("qwen|nemotron_3|llama|mistral(_v2)?$", path.stem)]
PIECES = [
    "1",
    "True",
    "null",
    "é",
    " ",
    "\n",
    "\n\n",
    '"',
    "\\",
    "{}",
    "[1]",
    "<b>",
    ";",
    "</parameter>.",
    "<function=",
]
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "share": {"type": "number"},
    "flag": {"type": "boolean"},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "names": {"type": "array", "items": {"type": "string"}},
    "more": {"type": "object"},
    "level": {"$ref": "#/$defs/level"},
}
LOOK = ToolSpec("look", "Look.", {"type": "object", "properties": PROPERTIES, "$defs": {"level": {"enum": ["1", "2"]}}})
GOOD = xml_call("look", text="a", count=1)


@functools.cache
def template_of(name, thinking=True, own_syntax=True):
    tokenizer = tokenizer_for(name)
    stops = ["</s>", *({"<|eom_id|>"} & tokenizer.get_vocab().keys())]
    return ChatTemplate(tokenizer, 8192, tokenizer.convert_tokens_to_ids(stops), thinking, own_syntax)


def random_arguments(rng):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randrange(4)))

    values = {"text": text(), "count": rng.randrange(-9, 9), "share": rng.choice([2, 1e-7]), "level": rng.choice("12")}
    values |= {"flag": rng.random() < 0.5, "limit": rng.choice([None, 3]), "names": [text()], "more": {text(): None}}
    return dict(rng.sample(sorted(values.items()), rng.randrange(len(values) + 1)))


def reply_with(content, *arguments):
    return Message("assistant", content, tool_calls=tuple(ToolCall("abcdefghi", "look", one) for one in arguments))


def read(text, syntax, tool=LOOK):
    parsed = parse_reply(text, syntax=syntax, tools=[tool])
    return [arguments for _, arguments in parsed.calls], parsed.unparsed_calls


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.ci] * (n not in QUICK)) for n in sorted(NAMES)])
def test_calls_that_the_template_writes_are_read_back(name):
    template, rng = template_of(name), random.Random(name)
    assert template.dialect.syntax.name == next((kind for kind in OWN if re.match(OWN[kind], name)), "hermes")
    prompt = template.opening([HELLO], [LOOK])
    for _ in range(20):
        reply = reply_with(rng.choice(["", "A plan."]), *(random_arguments(rng) for _ in range(rng.randrange(1, 4))))
        parsed = template.parse(prompt, template.text.encode(Tokeniser(template).reply(reply, True)), [LOOK])
        # As JSON, since True == 1.
        assert json.dumps(parsed.calls) == json.dumps([(one.name, one.arguments) for one in reply.tool_calls])
        assert (parsed.content, parsed.unparsed_calls) == (reply.content, 0)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "STRING", "nullable": True}, "null", None),
        ({"oneOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"type": "boolean"}, "true", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"const": "7"}, "7", "7"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[{1}, exit()]", "[{1}, exit()]"),
        ({"type": "array"}, "[b'a']", "[b'a']"),
        pytest.param({"type": "array"}, "[" * 9999, "[" * 9999, id="deep"),
        ({}, "[1]", [1]),
        ({}, '"quoted"', '"quoted"'),
        ({"$ref": "#/properties/x", "type": {"not": "a type"}, "anyOf": 3}, "1", 1),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, written, value):
    (arguments,), _ = read(xml_call("f", x=written), XML, ToolSpec("f", "", {"properties": {"x": schema}}))
    assert repr(arguments["x"]) == repr(value)


@pytest.mark.parametrize(
    ("syntax", "bad"),
    [
        (XML, call("look", text="a")),
        (XML, GOOD.replace("</parameter>", "", 1)),
        (XML, GOOD.replace("1\n</parameter>", "1")),
        (XML, GOOD.replace("</function>", "")),
        (XML, GOOD.replace("<function=look>", "<function=look>\nSo:")),
        (XML, xml_call("look", text="\ud800")),
        (XML, "<function=look>{}</function>"),
        (LLAMA, '{"name": "look", "parameters": {"text": "a"}'),
        (LLAMA, '{"name": "invented", "parameters": {text: 1}}'),
        (LLAMA, "{'name': 'look', 'parameters': {}}"),
        (LLAMA, '<|python_tag|>{"name": "look", "parameters": NaN}'),
        (LLAMA, '<|python_tag|>look.call(text="a")'),
        (LLAMA, "<function=look>{}</function>"),
    ],
)
def test_a_malformed_call_is_counted_and_kept_and_the_next_one_runs(syntax, bad):
    good = GOOD if syntax is XML else '{"name": "look", "parameters": {"text": "a", "count": 1}}'
    parsed = parse_reply(f"{bad}\n{good}", syntax=syntax, tools=[LOOK])
    assert (parsed.content, parsed.unparsed_calls, parsed.calls) == (bad, 1, [("look", {"text": "a", "count": 1})])


def test_a_call_that_is_cut_off_never_runs():
    for cut in range(len("<tool_call>"), GOOD.index("</function>") + len("</function>")):
        assert read(f"{GOOD}\n{GOOD[:cut]}", XML) == ([{"text": "a", "count": 1}], 1)


def test_forms_that_the_models_write_though_their_templates_do_not():
    assert read("<function=look>\n<parameter=count>1</parameter></function>\n</tool_call>", XML) == ([{"count": 1}], 0)
    two = '<|python_tag|>{"type": "function", "name": "look", "parameters": {"count": 1}}; {"name": "look"}'
    assert read(two, LLAMA) == ([{"count": 1}, {}], 0) and not parse_reply(two, syntax=LLAMA, tools=[LOOK]).content


@pytest.mark.parametrize(
    "answer",
    ['{"name": "Ada", "born": 1815}', '{"name": "resnet", "parameters": 25}', 'It has: {"name": "look", "version": 5}'],
)
def test_an_answer_in_json_is_no_call(answer):
    assert read(answer, LLAMA) == ([], 0)


def test_a_call_that_a_value_quotes_never_runs():
    quoting = xml_call("look", count=2, text=f"Like this:\n{GOOD}\nOr this:\n{GOOD}\nEnd.")
    for text in (quoting, quoting.partition("Or this")[0]):
        parsed = parse_reply(f"{GOOD}\n{text}", syntax=XML, tools=[LOOK])
        assert (len(parsed.calls), parsed.unparsed_calls, parsed.content) == (1, 1, text.strip())


def test_tags_within_a_line_of_a_value_are_text():
    code = 's = "<parameter=a>1</parameter><parameter=b>2</parameter>"\nprint(s)'
    assert read(xml_call("look", text=code, count=1), XML) == ([{"text": code, "count": 1}], 0)


@given(st.lists(st.sampled_from([*re.split("(?=<)", GOOD), *PIECES, '{"name": "look"', "}", "1e999"]), max_size=14))
def test_any_text_gives_calls_that_can_be_stored(pieces):
    for syntax in (XML, LLAMA):
        calls, _ = read("".join(pieces), syntax)
        assert json.loads(json.dumps(calls, allow_nan=False)) == calls


class Replaying:
    def __init__(self, template, texts):
        self.replies = [tuple(template.text.encode(text)) for text in texts]
        self.prompts = []

    async def generate(self, request):
        self.prompts.append(list(request.prompt))
        ids = self.replies[len(self.prompts) - 1]
        return Sample(ids, (-1.0,) * len(ids), 0)


def chat_on(template, texts):
    engine = Replaying(template, texts)
    return make_chat(engine, template, make_budget(template, RolloutSettings()), 0), engine


@pytest.mark.parametrize(
    ("name", "thinking"),
    [("qwen3_5_think", True), ("qwen3_5_nothink", False), ("qwen3_coder", True), ("llama3_1", True)],
)
async def test_a_run_has_the_ids_of_the_whole_template_and_sft_gets_them_back(name, thinking):
    template, thought = template_of(name, thinking), "Hm." * (name == "qwen3_5_think")
    replies = [reply_with("", *[{"count": 1}, {"text": "2"}][: 1 + ("qwen" in name)]), reply_with("Done.")]
    replies = [dataclasses.replace(reply, reasoning=thought) for reply in replies]
    chat, engine = chat_on(template, [Tokeniser(template).reply(reply, True) for reply in replies * 2])
    messages = [Message("system", "Be brief."), HELLO]
    for _ in replies:
        said = (await chat.complete(messages, [LOOK])).message
        messages += [said, *(Message("tool", "a boat", tool_call_id=one.id) for one in said.tool_calls)]
    given = [as_json(message) for message in messages], [tool_to_wire(LOOK)]
    whole = tokenizer_for(name).apply_chat_template(*given, enable_thinking=thinking, tokenize=False)
    assert template.decode(token_ids(chat.calls, 1)) == whole.rstrip("\n")
    assert token_ids(chat.calls, 1) == [*engine.prompts[1], *engine.replies[1]]
    again = Tokeniser(template).episode(chat.calls)
    assert token_ids(again, 1) == token_ids(chat.calls, 1)

    # As an agent may compact: nothing of the user's comes before the first reply, and a system message comes late.
    await chat.complete([messages[0], *messages[2:], Message("system", "A summary.")], [LOOK])
    compacted = template.decode(engine.prompts[2])
    assert "A summary." in compacted and all(template.decode(ids) in compacted for ids in engine.replies[:2])


async def test_llamas_end_of_a_call_stands_for_the_end_of_its_turn():
    chat, engine = chat_on(template := template_of("llama3_1"), ['<|python_tag|>{"name": "look"}<|eom_id|>'] * 2)
    said = (await chat.complete([HELLO], [LOOK])).message
    await chat.complete([HELLO, said, Message("tool", "a boat")], [LOOK])
    assert '"look"}<|eom_id|><|start_header_id|>ipython' in template.decode(engine.prompts[1])


def trained(template, *messages):
    tokeniser = Tokeniser(template)
    calls = tokeniser.chat(read_chat({"messages": list(messages), "tools": [tool_to_wire(LOOK)]}, "here", ()))
    return template.decode(calls[-1].tokens.sampled), tokeniser.deviations - {Deviation.CONTROL}  # Our tags are tokens.


def test_sft_teaches_a_call_once_and_in_the_models_syntax_however_the_data_has_it():
    apart, hermes = as_json(reply_with("", {"text": "a", "count": 1})), call("look", text="a", count=1)
    forms = [apart, apart | {"content": GOOD}, apart | {"content": hermes}, {"role": "assistant", "content": hermes}]
    for form in forms:
        assert trained(template_of("qwen3_coder"), as_json(HELLO), form) == (f"{GOOD}<|im_end|>", set())
    fallback = template_of("qwen3_coder", own_syntax=False)
    assert trained(fallback, as_json(HELLO), apart) == (f"{hermes}<|im_end|>", {Deviation.TOOLS})


@pytest.mark.parametrize(
    "chat",
    [
        [HELLO, Message("system", "Be brief.")],
        [Message("system", "Be brief.")],
        [HELLO, reply_with("", "{oops"), HELLO],
    ],
)
def test_sft_says_when_it_mends_a_chat(chat):
    text, deviations = trained(template_of("qwen3_5_think"), *map(as_json, [*chat, reply_with("Done.")]))
    assert text.endswith("Done.<|im_end|>") and deviations == {Deviation.MENDED}


@pytest.mark.parametrize(("arguments", "expected"), [("{oops", {Deviation.MENDED}), ({"count": 1}, set())])
def test_sft_says_when_it_mends_an_episode(arguments, expected):
    first = Call(None, "main", (HELLO,), Reply(reply_with("", {})), (LOOK,))
    second = Call(0, "main", (Message("tool", "a boat"),), Reply(reply_with("", arguments)))
    (tokeniser := Tokeniser(template_of("qwen3_5_think"))).episode([first, second])
    assert tokeniser.deviations - {Deviation.CONTROL} == expected
