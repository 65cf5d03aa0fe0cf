"""A request that uses every feature of its API is damaged at random. It is answered or refused, and nothing else."""

import asyncio
import contextlib
import copy
import gzip
import io
import json
import shutil

import aiohttp
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hs_jax
from hs_jax.acting.proxy.server import MAX_BODY_BYTES
from hs_jax.acting.proxy.wire import MAX_NESTING, MAX_VALUES
from tests.support.plugins import LookingEngine
from tests.support.proxy import LOOK, SCHEMA, served

TEXT, ARGUMENTS, TOOL = {"type": "text", "text": "Look."}, {"path": "a"}, LOOK | {"parameters": SCHEMA}
CALL = {"name": "look", "arguments": json.dumps(ARGUMENTS)}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"id": i, "function": CALL} for i in "ab"]},
        {"role": "tool", "tool_call_id": "b", "content": "Seen."},
    ],
    "tools": [{"type": "function", "function": TOOL}],
    "stream_options": {"include_usage": True},
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [TEXT]},
        {"type": "reasoning", "summary": [TEXT]},
        {"type": "function_call", "call_id": "a", "namespace": "box", **CALL},
        {"type": "custom_tool_call", "call_id": "b", "name": "look", "input": "a"},
        {"type": "function_call_output", "call_id": "a", "output": "Seen."},
    ],
    "tools": [{"type": "namespace", "name": "box", "tools": [{"type": "function", **TOOL}]}, LOOK | {"type": "custom"}],
    "previous_response_id": None,
}
USE = {"type": "tool_use", "id": "a", "name": "look", "input": ARGUMENTS}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}, TEXT]},
    ],
    "tools": [LOOK | {"input_schema": SCHEMA}],
}
GEMINI = {
    "systemInstruction": {"parts": [TEXT]},
    "contents": [
        {"role": "user", "parts": [TEXT]},
        {"role": "model", "parts": [TEXT | {"thought": True}, {"functionCall": {"name": "look", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"id": "a", "name": "look", "response": {"output": "Seen."}}}]},
    ],
    "tools": [{"functionDeclarations": [TOOL]}],
}
APIS = {
    "chat": (CHAT, ["/v1/chat/completions"]),
    "responses": (RESPONSES, ["/v1/responses"]),
    "messages": (MESSAGES, ["/v1/messages", "/v1/messages/count_tokens"]),
    "gemini": (
        GEMINI,
        [f"/v1/models/m:{method}" for method in ("generateContent", "streamGenerateContent", "countTokens")],
    ),
}


def nested(levels):
    return json.loads('{"a":' * levels + "1" + "}" * levels)


WORDS = ["", "assistant", "model", "system", "tool", "tool_use", "namespace", "\ud83d", "\0", "<|im_end|>", "call0x0"]
QUOTED = ['{"a": NaN}', '{"a": "\\ud800"}', "[" * 2000, json.dumps([{"name": "t", "parameters": nested(198)}])]
ODD = [None, True, 0, -1.5, 10**400, float("nan"), float("inf"), [], {}, nested(MAX_NESTING - 10), nested(195)]
JUNK = st.recursive(
    st.sampled_from([*WORDS, *QUOTED, *ODD]) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["text", "name", "\udc00"]), inner),
    max_leaves=3,
)
DAMAGE = st.lists(st.tuples(st.sampled_from(["replace", "delete", "move"]), st.integers(0, 999), JUNK), max_size=3)


def slots(value, levels=7):
    if levels and isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key], levels - 1)


def damaged(body, damage):
    body = json.loads(json.dumps(body))
    for kind, number, junk in damage:
        found = list(slots(body))
        (parent, key), (source, other) = found[number % len(found)], found[number // 7 % len(found)]
        if kind == "delete":
            del parent[key]
        else:
            parent[key] = copy.deepcopy(junk if kind == "replace" else source[other])
    return body


async def post(url, body, **headers):
    data = io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())
    async with aiohttp.request("POST", url, data=data, headers={"x-api-key": "key", **headers}) as response:
        return response.status, await response.text()


@pytest.mark.parametrize("api", APIS)
def test_a_damaged_request_is_answered_or_refused_and_can_be_stored(tiny_model, tmp_path, api):
    (whole, paths), stack, answered = APIS[api], contextlib.AsyncExitStack(), []

    async def episode(body, damage):
        for path in paths:
            status, text = await post(url + path, body)
            assert status in ((200, 400) if damage else (200,)), text
        assert not recorder.channel_of("key").failure.done()
        answered.append((await post(f"{url}/v1/reward", {"reward": 1}))[0] == 200)

    @settings(max_examples=100)
    @given(DAMAGE, st.booleans())
    @example([], True)
    def fuzz(damage, stream):
        runner.run(episode(damaged(whole | {"stream": stream, "model": "m"}, damage), damage))

    with asyncio.Runner() as runner:
        url, recorder = runner.run(stack.enter_async_context(served(tiny_model, LookingEngine(tiny_model), tmp_path)))
        try:
            fuzz()
        finally:
            runner.run(stack.aclose())
    episodes = list(hs_jax.read_episodes(tmp_path))
    assert len(episodes) == sum(answered) and 10 < sum(answered) < len(answered) - 10  # Both outcomes were met.


async def test_bodies_past_a_limit_or_badly_encoded_are_refused(tiny_model, tmp_path):
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path) as (url, recorder):

        async def status_of(body, **headers):
            return (await post(f"{url}/v1/chat/completions", body, **headers))[0]

        plain, zipped = json.dumps(CHAT).encode(), {"Content-Encoding": "gzip"}
        assert await status_of(b"\xef\xbb\xbf" + plain) == await status_of(gzip.compress(plain), **zipped) == 200
        assert await status_of(plain, **zipped) == 400
        assert await status_of(gzip.compress(b" " * (MAX_BODY_BYTES + 1), 1), **zipped) == 413
        assert await status_of({"messages": [0] * MAX_VALUES}) == 413
        assert [await status_of(CHAT | {"a": nested(n)}) for n in (MAX_NESTING - 1, MAX_NESTING)] == [200, 400]
        assert await status_of(plain.replace(b'"string"', b"1e999")) == 400
        assert await status_of(CHAT | {"tools": QUOTED[-1]}) == 400
        assert not recorder.channel_of("key").failure.done()


@pytest.mark.parametrize(("message", "count"), [({}, 10_000), ({"content": "7 " * 200_000}, 1)])
async def test_what_is_far_too_long_is_never_tokenised(tiny_model, tmp_path, message, count):
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path) as (url, recorder):
        recorder.channel_of("key").chat.complete = None
        status, text = await post(
            f"{url}/v1/chat/completions", {"messages": [{"role": "assistant", **message}] * count}
        )
    assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")


async def test_what_the_chat_template_cannot_render_is_refused(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    strict = "{% for tool in tools or [] %}{{ tool.function.parameters.get('title', '') + '' }}{% endfor %}"
    (model / "chat_template.jinja").write_text(strict + (model / "chat_template.jinja").read_text())
    body = MESSAGES | {"tools": [LOOK | {"input_schema": {"title": 7}}]}
    async with served(model, LookingEngine(model), tmp_path) as (url, recorder):
        answers = [await post(url + path, body) for path in APIS["messages"][1]]
        assert not recorder.channel_of("key").failure.done()
    assert [(status, "chat template refuses" in text) for status, text in answers] == [(400, True)] * 2
