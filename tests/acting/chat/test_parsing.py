import json

import pydantic_core
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_jax.acting.chat.parsing import MAX_UNPARSED, parse_reply

FRAGMENTS = ["<tool_call>", "</tool_call>", "<think>", "</think>", '{"name": "f"', ', "arguments": ', *'{}[]"\\\n1']
TEXT = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)
ARGUMENTS = st.dictionaries(TEXT, TEXT | st.integers() | st.lists(TEXT, max_size=2), max_size=3)
VALUES = ["NaN", "-Infinity", "1e999", "9" * 4000, '"\\udc00"', '"\ud800"', '{"\\ud800": 1}', '"\0\n"', "null"]
VALUES += ["[" * levels + "]" * levels for levels in (20, 250, 5000)]


def format_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


GOOD = format_call("f", {"a": 1})


@given(st.lists(st.tuples(TEXT, ARGUMENTS), max_size=3))
def test_formatted_calls_are_read_back_whatever_their_strings_hold(calls):
    parsed = parse_reply("\n".join(["Here goes.", *(format_call(*call) for call in calls)]))
    assert (parsed.content, parsed.calls, parsed.unparsed_calls) == ("Here goes.", calls, 0)


@given(TEXT, st.booleans())
def test_any_text_gives_calls_that_can_be_stored(text, starts_in_thought):
    parsed = parse_reply(text, starts_in_thought)
    assert len(parsed.calls) + parsed.unparsed_calls <= text.count("<tool_call>")
    assert json.loads(json.dumps(parsed.calls, allow_nan=False)) == [list(call) for call in parsed.calls]


def test_a_good_call_survives_a_second_one_cut_off_anywhere():
    for cut in range(len("<tool_call>"), GOOD.rindex("}") + 1):
        parsed = parse_reply(f"{GOOD}\n{GOOD[:cut]}")
        assert (parsed.calls, parsed.unparsed_calls) == ([("f", {"a": 1})], 1)


def test_a_call_inside_reasoning_does_not_run():
    parsed = parse_reply(f"<think>\nMaybe {GOOD}\n</think>\n\nNo.")
    assert (parsed.calls, parsed.content, parsed.reasoning) == ([], "No.", f"Maybe {GOOD}")


def test_arguments_written_as_a_string_of_json_are_read():
    assert parse_reply(format_call("f", '{"a": 1}')).calls == [("f", {"a": 1})]


@pytest.mark.parametrize("arguments", ["NaN", '"\\ud800"', "[" * 50 + "]" * 50, "[" * 100_000, "1" * 5000])
def test_json_that_other_readers_choke_on_is_an_unparsed_call(arguments):
    parsed = parse_reply(f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>')
    assert (parsed.calls, parsed.unparsed_calls) == ([], 1)


@given(st.lists(st.sampled_from(VALUES), max_size=3), st.sampled_from(["{}", '{{"a": [{}]}}', "quoted"]), TEXT)
def test_a_call_that_is_read_is_strict_json_whatever_its_values(values, form, noise):
    for value in values:
        arguments = json.dumps(f'{{"a": {value}}}') if form == "quoted" else form.format(value)
        parsed = parse_reply(f'{GOOD}<tool_call>{{"name": "g", "arguments": {arguments}}}</tool_call>{noise}')
        assert parsed.calls[0] == ("f", {"a": 1}) and len(parsed.calls) + parsed.unparsed_calls >= 2
        stored = json.dumps(parsed.calls, allow_nan=False, ensure_ascii=False).encode()
        assert pydantic_core.from_json(stored) == [list(call) for call in parsed.calls]


def test_a_reply_that_repeats_the_tag_is_not_searched_again_for_each():
    for count, calls in ((MAX_UNPARSED - 1, 2), (MAX_UNPARSED, 1), (100_000, 1)):
        parsed = parse_reply(GOOD + "<tool_call>" * count + GOOD)
        assert (len(parsed.calls), parsed.unparsed_calls) == (calls, count + 2 - calls)
