import asyncio
import io
import json
import random
import re
import shutil

import aiohttp
import anthropic
import openai
import pytest
from google import genai
from hypothesis import given
from hypothesis import strategies as st

import hs_jax
from hs_jax.acting.chat.factory import make_budget, make_chat
from hs_jax.acting.proxy import channel, server
from hs_jax.acting.proxy.responses import Responses, Stored
from hs_jax.acting.proxy.wire import OverflowRefusalError, RefusalError, read_body
from hs_jax.core.errors import ContextOverflowError, EngineError
from hs_jax.core.settings import RolloutSettings
from hs_jax.core.trajectory.messages import NOT_TEXT, Message, Reply, ToolCall
from hs_jax.core.trajectory.tree import token_ids
from tests.support import proxy
from tests.support.plugins import LookingEngine
from tests.support.proxy import CLIENTS, served
from tests.support.scripted import ScriptedEngine, call

HELLO = [{"role": "user", "content": "Hello"}]
ERRORS = (openai.APIError, anthropic.APIError, genai.errors.APIError)


class SlowEngine(LookingEngine):
    def __init__(self, folder, wait):
        super().__init__(folder)
        self.wait, self.requests = wait, []

    async def generate(self, request):
        self.requests.append(request)
        await self.wait()
        return await super().generate(request)


async def post(url, path, body, key="key", headers=None):
    data = io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())
    headers = {"x-api-key": key} | (headers or {})
    async with aiohttp.request("POST", url + path, data=data, headers=headers) as response:
        return response.status, await response.json()


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_slow_stream_is_kept_alive_and_sampled_with_our_settings(tiny_model, tmp_path, monkeypatch, client):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.01)
    engine = SlowEngine(tiny_model, lambda: asyncio.sleep(0.1))
    overrides = {"rollout.temperature": 0.7, "rollout.max_new_tokens": 99}
    async with served(tiny_model, engine, tmp_path, overrides) as (url, _):
        assert (await client(url, "key", stream=True))[:2] == ("All seen.", [{"path": "b"}, {"path": "a"}])
    assert {(request.temperature, request.max_new_tokens) for request in engine.requests} == {(0.7, 99)}


async def test_keep_alives_come_before_the_reply_and_hanging_up_cancels_it(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.01)
    cancelled = asyncio.Event()

    async def forever():
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async with served(tiny_model, SlowEngine(tiny_model, forever), tmp_path) as (url, recorder):
        body = {"messages": HELLO, "stream": True}
        async with aiohttp.request("POST", f"{url}/v1/messages", json=body, headers={"x-api-key": "key"}) as response:
            assert [await response.content.readline() for _ in range(6)][::3] == [b"event: ping\n"] * 2
        await asyncio.wait_for(cancelled.wait(), 30)
        assert recorder.channel_of("key").chat.calls == []


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
async def test_an_engines_failure_is_the_clients_own_error(tiny_model, tmp_path, monkeypatch, client, late):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.01 if late else 30)

    async def fail():
        await asyncio.sleep(0.05)
        raise EngineError("out of memory")

    async with served(tiny_model, SlowEngine(tiny_model, fail), tmp_path) as (url, _):
        # The Responses helper reports a failed response only as the lack of a completed one.
        with pytest.raises((*ERRORS, RuntimeError), match=r"out of memory|response\.completed"):
            await client(url, "key", stream=True)


@pytest.mark.parametrize(
    ("client", "wording"),
    [
        (proxy.chat_completions, "maximum context length is 1000 tokens"),
        (proxy.responses, "exceeds the context window"),
        (proxy.messages, r"prompt is too long: (at least )?\d+ tokens > 999 maximum"),
        (proxy.gemini, r"400 INVALID_ARGUMENT.*input token count \((at least )?\d+\) exceeds"),
    ],
)
async def test_overflow_is_a_400_in_the_vendors_words(tiny_model, tmp_path, client, wording):
    limits = {"rollout.max_prompt_tokens": 1, "rollout.max_response_tokens": 999}
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path, limits) as (url, _):
        for size in (1000, 1_000_000):
            with pytest.raises(ERRORS, match=wording) as raised:
                await client(url, "key", stream=True, prompt="7 " * size)
            assert not isinstance(raised.value, openai.APIError) or raised.value.code == "context_length_exceeded"
        assert (await client(url, "key", stream=True))[0] == "All seen."


async def test_an_error_takes_no_secret_to_the_agent(tiny_model, tmp_path, monkeypatch):
    async def complain():
        raise EngineError("Refused sk-0123456789.")

    monkeypatch.setenv("MY_KEY", "sk-0123456789")
    async with served(tiny_model, SlowEngine(tiny_model, complain), tmp_path) as (url, _):
        assert "Refused $MY_KEY." in str(await post(url, "/v1/chat/completions", {"messages": HELLO}))


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/models/m:countTokens"])
async def test_a_bad_request_is_refused_and_does_not_end_the_episode(tiny_model, tmp_path, path):
    deep = b'{"messages": ' + b"[" * 100_000
    odd = {"messages": [{"role": "king"}], "input": [{"type": "dance"}], "contents": 7, "tools": "[" * 5000}
    empty = {"messages": [], "input": [], "contents": []}
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path) as (url, recorder):
        answers = [await post(url, path, body) for body in (b"", b"\xff", b"NaN", deep, [], {}, odd, empty)]
        answers += [await post(url, path, b" " * (server.MAX_BODY_BYTES + 1)), await post(url, path, {}, key="")]
        answers += [await post(url, f"{path}/more", {})]
        assert not recorder.channel_of("key").failure.done()
    assert [status for status, _ in answers] == [400] * 8 + [413, 401, 404]
    assert all(body["error"]["message"] for _, body in answers)


async def test_whatever_is_accepted_can_be_stored_and_read(tiny_model, tmp_path):
    nested = json.loads('{"a":' * 97 + "1" + "}" * 97)
    content = [{"type": "text", "text": "half \ud83d and whole \U0001f600"}, {"type": "image_url", "image_url": {}}]
    body = {"messages": [{"role": "user", "content": content}], "tools": [{"name": "t", "parameters": nested}]}
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path) as (url, _):
        assert (await post(url, "/v1/chat/completions", body))[0] == 200
        await post(url, "/v1/reward", {"reward": 1})
    (episode,) = hs_jax.read_episodes(tmp_path)
    assert episode.messages[0].content == f"half \ufffd and whole \U0001f600\n\n{NOT_TEXT}"


@given(st.binary(max_size=20) | st.text('{}[]":,\\ud8301eN-', max_size=20).map(str.encode))
def test_any_body_is_json_or_a_refusal(data):
    try:
        value = read_body(data)
    except RefusalError as refusal:
        assert refusal.status == 400
    else:
        assert json.loads(json.dumps(value, ensure_ascii=False).encode()) == value


async def test_the_billing_line_does_not_break_the_chain_but_a_real_change_does(tiny_model, tmp_path):
    async with served(tiny_model, ScriptedEngine(tiny_model, lambda prompt: "Yes."), tmp_path) as (url, recorder):
        history = list(HELLO)
        for number, rules in enumerate(["Be brief.", "Be brief.", "Be long."]):
            system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={number};", rules)]
            await post(url, "/v1/messages?beta=true", {"system": system, "messages": history})
            history += [{"role": "assistant", "content": "Yes."}, *HELLO]
        calls = recorder.channel_of("key").chat.calls
    assert [(call.parent, call.follows) for call in calls] == [(None, None), (0, 0), (None, 1)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
async def test_a_good_call_before_a_cut_off_one_is_delivered(tiny_model, tmp_path, client, stream):
    encode = ScriptedEngine(tiny_model, []).encode
    engine = ScriptedEngine(tiny_model, [encode(call("look", path="a") + '<tool_call>{"name": "lo'), "Done."])
    async with served(tiny_model, engine, tmp_path) as (url, _):
        assert (await client(url, "key", stream))[:2] == ("Done.", [{"path": "a"}])


async def test_without_tools_a_call_stays_text(tiny_model, tmp_path):
    async with served(tiny_model, ScriptedEngine(tiny_model, [call("look")]), tmp_path) as (url, _):
        _, answer = await post(url, "/v1/chat/completions", {"messages": HELLO})
    assert answer["choices"][0]["message"] == {"role": "assistant", "content": call("look")}


async def test_an_agent_can_name_a_calls_role(tiny_model, tmp_path):
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path) as (url, recorder):
        asked = [{server.ROLE_HEADER: role} for role in ("summary", "boss")]
        answers = [await post(url, "/v1/chat/completions", {"messages": HELLO}, headers=header) for header in asked]
        assert [call.role for call in recorder.channel_of("key").chat.calls] == ["summary"]
    assert [status for status, _ in answers] == [200, 400]


async def test_a_stored_response_belongs_to_its_episode(tiny_model, tmp_path):
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path) as (url, _):
        _, first = await post(url, "/v1/responses", {"input": "A secret"}, key="one")
        status, _ = await post(url, "/v1/responses", {"input": "Go on", "previous_response_id": first["id"]}, key="two")
    assert status == 400


def test_namespaces_and_free_text_tools_go_there_and_back():
    tools = [{"type": "namespace", "name": "box", "tools": [{"type": "custom", "name": "patch"}]}, {"type": "search"}]
    exchange = Responses({"input": "Go", "tools": tools}, Stored())
    assert [tool.name for tool in exchange.tools] == ["box__patch"]
    message = Message("assistant", "Now.", "Hm.", (ToolCall("c1", "box__patch", {"input": "+ a line"}),))
    output = exchange.answer(Reply(message))["output"]
    assert (output[-1]["type"], output[-1]["namespace"], output[-1]["name"]) == ("custom_tool_call", "box", "patch")
    assert Responses({"input": output}, Stored()).messages[-1] == message


def in_each_api(*texts):
    """A conversation, in which the user and the assistant take turns, by the route that takes it."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    contents = [{"role": ("user", "model")[n % 2], "parts": [{"text": text}]} for n, text in enumerate(texts)]
    bodies = {"/v1/chat/completions": {"messages": messages}, "/v1/messages": {"messages": messages}}
    return bodies | {"/v1/responses": {"input": messages}, "/v1/models/m:generateContent": {"contents": contents}}


@pytest.mark.parametrize("path", in_each_api())
async def test_a_prefill_is_refused_unless_it_is_a_reply_that_lost_its_call(tiny_model, tmp_path, path):
    tools = {"tools": [proxy.LOOK | {"type": "function", "input_schema": {}, "functionDeclarations": [proxy.LOOK]}]}
    engine = ScriptedEngine(tiny_model, ["Looking." + call("unknown"), "Again." + call("unknown"), "Done."])
    async with served(tiny_model, engine, tmp_path) as (url, recorder):
        asked = [("Hi", "Well,"), ("Hi", ""), ("Hi",), ("Hi", "Looking."), ("Hi", "Looking.Again."), ("Hi", "Done.")]
        answers = [await post(url, path, in_each_api(*texts)[path] | tools) for texts in asked]
        assert (await post(url, "/v1/messages/count_tokens", in_each_api("Hi", "Well,")["/v1/messages"]))[0] == 200
        assert not recorder.channel_of("key").failure.done()
    assert [status for status, _ in answers] == [400, 400, 200, 200, 200, 400]
    assert "prefill" in answers[0][1]["error"]["message"]


@pytest.mark.parametrize(("query", "headers"), [("?key=mine", {}), ("", {"api-key": "mine"})])
async def test_a_key_may_come_as_gemini_or_azure_takes_it(tiny_model, tmp_path, query, headers):
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path) as (url, recorder):
        for path, body in in_each_api("Hi").items():
            await post(url, path + query, body, key="", headers=headers)
        assert len(recorder.channel_of("mine").chat.calls) == 4


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        ("/v1/chat/completions", "functions", [proxy.LOOK]),
        ("/v1/responses", "prompt", {"id": "pmpt_1"}),
        ("/v1/responses", "conversation", "conv_unknown"),
        ("/v1/models/m:generateContent", "cachedContent", "cachedContents/1"),
        ("/v1/models/m:generateContent", "generationConfig", {"candidateCount": 2}),
    ],
)
async def test_a_field_that_would_change_the_question_is_not_ignored(tiny_model, tmp_path, path, field, value):
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path) as (url, _):
        status, refusal = await post(url, path, in_each_api("Hi")[path] | {field: value})
        assert (await post(url, path, in_each_api("Hi")[path] | {field: None}))[0] == 200
    assert status == 400 and field.lower() in refusal["error"]["message"].lower()


@pytest.mark.parametrize("kind", [{"type": "item_reference"}, {}])
async def test_a_reply_may_come_back_as_references_to_its_items(tiny_model, tmp_path, kind):
    tools = {"tools": [proxy.LOOK | {"type": "function"}]}
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path) as (url, recorder):
        _, first = await post(url, "/v1/responses", {"input": HELLO} | tools)
        references = [kind | {"id": item["id"]} for item in first["output"]]
        asked = [("key", references), ("key", references * 2), ("another", references)]
        answers = [
            await post(url, "/v1/responses", {"input": HELLO + items + HELLO} | tools, key) for key, items in asked
        ]
        calls = recorder.channel_of("key").chat.calls
    assert [status for status, _ in answers] == [200, 400, 400]
    assert (calls[1].parent, calls[1].messages) == (0, (Message("user", "Hello"),))


async def test_a_conversation_keeps_its_items_and_its_turns(tiny_model, tmp_path):
    async with (
        served(tiny_model, ScriptedEngine(tiny_model, ["One.", "Two."]), tmp_path) as (url, recorder),
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client,
    ):
        await client.conversations.create()
        name = (await client.conversations.create(items=HELLO)).id
        await client.responses.create(model="m", conversation=name)
        await client.responses.create(model="m", conversation={"id": name}, input="Go on")
        calls = recorder.channel_of("key").chat.calls
    assert [(call.parent, call.messages[0].content) for call in calls] == [(None, "Hello"), (0, "Go on")]


async def test_a_streamed_thought_comes_in_the_deltas_of_its_api(tiny_model, tmp_path):
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path) as (url, _):
        async with anthropic.AsyncAnthropic(base_url=url, api_key="key") as client:
            events = await client.messages.create(model="m", max_tokens=9, messages=HELLO, stream=True)
            deltas = [event.delta.to_dict() async for event in events if event.type == "content_block_delta"]
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key") as client:
            events = await client.responses.create(model="m", input="Hello", stream=True)
            assert [event.delta async for event in events if event.type == "response.reasoning_text.delta"] == ["Hm."]
    assert deltas[:2] == [
        {"type": "thinking_delta", "thinking": "Hm."},
        {"type": "signature_delta", "signature": "unsigned"},
    ]


SMALL = {"rollout.max_prompt_tokens": 1, "rollout.max_response_tokens": 199}


async def test_a_count_is_exact_or_says_that_it_is_not(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "_ALWAYS_COUNTED", 1000)
    long, huge = (in_each_api("7 " * size)["/v1/messages"] for size in (5000, 50_000))
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path, SMALL) as (url, recorder):
        exact = recorder.channel_of("key").chat.count_tokens([Message("user", "7 " * 5000)])
        assert await post(url, "/v1/messages/count_tokens", long) == (200, {"input_tokens": exact})
        refusals = [await post(url, "/v1/messages", long), await post(url, "/v1/messages/count_tokens", huge)]
    assert [(status, "too long: at least" in str(body)) for status, body in refusals] == [(400, True)] * 2


@pytest.mark.parametrize("limit", [50, 5000])
async def test_an_endpoints_overflow_gives_no_estimate_as_a_count(limit):
    class Full:
        async def reply(self, request):
            raise ContextOverflowError("Too long.")

    chat = make_chat(Full(), None, make_budget(None, RolloutSettings(max_prompt_tokens=limit)), 0)
    with pytest.raises(OverflowRefusalError, match=r"has about 10\d tokens"):
        await channel.Channel(chat, limit).start([Message("user", "7 " * 200)], (), None)


@pytest.mark.parametrize(("shown", "status"), [("", 200), ("{{ message.reasoning_content }}", 400)])
async def test_long_reasoning_counts_only_where_the_template_keeps_it(tiny_model, tmp_path, shown, status):
    model, thought = shutil.copytree(tiny_model, tmp_path / "model"), "7 " * 20_000
    template, first = model / "chat_template.jinja", "{% for message in messages %}" + shown + "{% endfor %}"
    template.write_text(first + template.read_text())
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Hi", "reasoning_content": thought}, *HELLO]}
    async with served(model, LookingEngine(model), tmp_path, SMALL) as (url, _):
        answer = await post(url, "/v1/chat/completions", body)
    assert (answer[0], "at least" in str(answer)) == (status, status == 400)  # So not all of it was tokenised.


async def test_256_concurrent_episodes_lose_and_mix_nothing(tiny_model, tmp_path):
    dice, everyone = random.Random(0), asyncio.Barrier(256)

    class Engine(ScriptedEngine):
        async def generate(self, request):
            await everyone.wait()  # So all really are in flight at once.
            await asyncio.sleep(dice.random() / 10)
            return await super().generate(request)

    def script(prompt):
        return call("look", path=re.search(r"<\d+>", prompt)[0])

    async def converse(number):
        messages = [{"role": "user", "content": f"<{number}>"}]
        for _ in range(3):
            body = {"messages": messages, "tools": [proxy.LOOK]}
            _, answer = await post(url, "/v1/chat/completions", body, key=f"key{number}")
            reply = answer["choices"][0]["message"]
            messages += [reply, {"role": "tool", "content": reply["tool_calls"][0]["function"]["arguments"]}]
        await post(url, "/v1/reward", {"reward": number}, key=f"key{number}")

    async with served(tiny_model, engine := Engine(tiny_model, script), tmp_path) as (url, _):
        await asyncio.gather(*map(converse, range(256)))
    episodes = sorted(hs_jax.read_episodes(tmp_path), key=lambda episode: episode.reward)
    marks = [re.findall(r"<(\d+)>", engine.decode(token_ids(episode.calls, 2))) for episode in episodes]
    assert marks == [[str(number)] * 6 for number in range(256)]
    stored = [token_ids(e.calls, i)[: c.reply.prompt_tokens] for e in episodes for i, c in enumerate(e.calls)]
    assert sorted(stored) == sorted(engine.prompts)


async def test_a_harness_cannot_send_a_prefill_to_the_chat_itself(tiny_model, tmp_path):
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path) as (_, recorder):
        with pytest.raises(ValueError, match="prefill"):
            await recorder.channel_of("key").chat.complete([Message("user", "Hi"), Message("assistant", "Well,")])
