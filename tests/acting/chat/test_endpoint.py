import asyncio
import email.utils
import json
import time

import pytest

from hs_jax.acting.chat.endpoint import OpenAIEndpoint, retry_after
from hs_jax.acting.chat.factory import make_budget, make_chat
from hs_jax.core.errors import ContextOverflowError, EngineError, PromptTooLongError, UserError
from hs_jax.core.protocols import ReplyRequest
from hs_jax.core.settings import EndpointSettings, RolloutSettings
from hs_jax.core.trajectory.messages import Message, ToolSpec
from tests.support.endpoint import answer, completion, serving

HELLO = [Message("user", "Hello")]
TOOLS = [ToolSpec("ls", "", {})]
OVERFLOW = 400, '{"error": {"message": "This model\'s maximum context length is 4096 tokens."}}', {}


@pytest.fixture
def waits(monkeypatch):
    asked, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: asked.append(seconds) or sleep(0))
    return asked


DRAFT = 'Maybe <tool_call>{"name": "rm"}</tool_call> or'


def chat_at(url, **settings):
    endpoint = OpenAIEndpoint(EndpointSettings(url, "m", retries=2))
    return make_chat(endpoint, None, make_budget(None, RolloutSettings(**settings)), 0)


def in_turn(*answers):
    remaining = iter(answers)
    return serving(lambda body: next(remaining))


async def test_retries_back_off_and_honour_retry_after(waits):
    with in_turn((503, "busy", {}), (429, "slow down", {"Retry-After": "17"}), completion("Hi")) as (url, _):
        assert (await chat_at(url).complete(HELLO)).message.content == "Hi"
    assert 0.5 <= waits[1] < 1
    assert waits[2] == pytest.approx(17, abs=1)


async def test_retry_after_holds_for_the_next_episode_too(waits):
    with in_turn((429, "quota", {"Retry-After": "3600"})) as (url, requests):
        chat = chat_at(url)
        for _ in range(2):
            with pytest.raises(EngineError, match="asks for a wait"):
                await chat.complete(HELLO)
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (completion('Maybe <tool_call>{"name": "rm"}</tool_call> no.\n</think>\n\nDone.'), ("Done.", [])),
        (completion('Maybe <tool_call>{"name": "rm"}</tool_call> no.</think>Done.'), ("Done.", [])),
        (completion(DRAFT, finish="length"), (DRAFT, [])),
        (completion("I removed a </think> tag."), ("I removed a </think> tag.", [])),
        (completion('<tool_call>{"name": "ls"}</tool_call>', calls=[("ls", "{}")]), ("", ["ls"])),
        (completion("    indented\n"), ("    indented\n", [])),
    ],
)
async def test_markup_that_a_server_leaves_in_the_text_is_read_once(answer, expected):
    with in_turn(answer) as (url, _):
        message = (await chat_at(url).complete(HELLO, TOOLS)).message
    assert (message.content, [call.name for call in message.tool_calls]) == expected


async def test_a_reply_of_reasoning_alone_ended_within_its_thought():
    parsed = answer({"content": None, "reasoning_content": "Hm"})
    with in_turn(completion(f"<think>{DRAFT}"), parsed, completion("<think>Hm</think>")) as (url, _):
        replies = [await chat_at(url).complete(HELLO, TOOLS) for _ in range(3)]
    assert [(reply.in_thought, reply.message.tool_calls) for reply in replies] == [(True, ()), (True, ()), (False, ())]


@pytest.mark.parametrize(("greeting", "calls"), [("Hm.\n</think>OK", 0), ("<think>Hm.</think>OK", 1), ("OK", 1)])
async def test_the_first_reply_shows_whether_a_servers_prompts_open_a_thought(greeting, calls):
    request = ReplyRequest(tuple(HELLO), tuple(TOOLS), 100, 1.0, 0)
    with in_turn(completion(greeting), completion(DRAFT)) as (url, _):
        await (endpoint := OpenAIEndpoint(EndpointSettings(url=url, model="m"))).greet(request)
        reply = await endpoint.reply(request)
    assert (len(reply.message.tool_calls), reply.in_thought) == (calls, not calls)


def test_retry_after_may_be_a_date_or_nonsense():
    assert retry_after(email.utils.formatdate(time.time() + 1000, usegmt=True)) == pytest.approx(1000, abs=60)
    assert retry_after("soon") == 0


@pytest.mark.parametrize(
    ("answer", "tries", "message"),
    [
        ((500, "broken", {}), 3, "failed 3 times"),
        ((401, "bad key sk-secret", {}), 1, r"401: bad key \[key\]$"),
        ((429, "quota", {"Retry-After": "86400"}), 1, r"86\d\d\d seconds"),
        ((200, '{"choices": [{"message": {"role": "assistant"}, "finish_reason": "error"}]}', {}), 3, "gave up"),
        ((307, "", {"Location": "/elsewhere"}), 1, "307"),
        ((200, "<html>", {}), 3, "no chat completion"),
    ],
)
async def test_a_failure_is_explained_without_the_key(waits, monkeypatch, answer, tries, message):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with serving(lambda body: answer) as (url, requests), pytest.raises(EngineError, match=message):
        await chat_at(url).complete(HELLO)
    assert [request["authorization"] for request in requests] == ["Bearer sk-secret"] * tries


async def test_a_full_context_is_the_policys_doing_only_after_the_first_call():
    with in_turn(OVERFLOW, completion("Hi"), OVERFLOW) as (url, _):
        chat = chat_at(url)
        with pytest.raises(PromptTooLongError):
            await chat.complete(HELLO)
        await chat.complete(HELLO)
        with pytest.raises(ContextOverflowError):
            await chat.complete(HELLO)


async def test_fullness_follows_the_servers_count():
    with in_turn(completion("Hi", prompt_tokens=500)) as (url, _):
        chat = chat_at(url, max_response_tokens=1500)
        await chat.complete(HELLO)
    assert chat.fullness(HELLO) == 0.25


async def test_the_newer_name_for_the_length_limit_is_learned():
    refusal = 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", {}
    with serving(lambda body: refusal if "max_tokens" in body else completion("Hi", finish="length")) as (
        url,
        requests,
    ):
        chat = chat_at(url, max_new_tokens=7)
        assert [(await chat.complete(HELLO)).truncated for _ in range(2)] == [True, True]
    assert [request.get("max_completion_tokens") for request in requests] == [None, 7, 7]


async def test_calls_get_unique_ids_and_broken_arguments_are_not_sent_back():
    inline = '<think>Hm</think><tool_call>{"name": "c", "arguments": {}}</tool_call>'
    with in_turn(completion(inline, [("a", '{"x": 1}'), ("b", "{oops")]), completion("Done")) as (url, requests):
        chat = chat_at(url)
        message = (await chat.complete(HELLO, TOOLS)).message
        results = [Message("tool", "", tool_call_id=call.id) for call in message.tool_calls]
        await chat.complete([*HELLO, message, *results], TOOLS)
    assert [(call.name, call.arguments) for call in message.tool_calls] == [("a", {"x": 1}), ("b", "{oops"), ("c", {})]
    assert (len({call.id for call in message.tool_calls}), message.reasoning, chat.calls[1].parent) == (3, "Hm", 0)
    assert [c["function"]["arguments"] for c in requests[1]["messages"][1]["tool_calls"]] == ['{"x": 1}', "{}", "{}"]


@pytest.mark.parametrize("ending", ["", "/", "/v1/", "/v1/chat/completions"])
async def test_the_url_may_be_written_in_any_usual_way(ending):
    with in_turn(completion("Hi")) as (url, _):
        assert (await chat_at(url.removesuffix("/v1") + ending).complete(HELLO)).message.content == "Hi"


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://me:pw@127.0.0.1/v1", "http://127.0.0.1/v1?api_key=pw"])
def test_a_bad_url_or_one_with_a_credential_is_refused(url):
    with pytest.raises(UserError, match="--endpoint") as error:
        chat_at(url)
    assert "pw" not in str(error.value)


async def test_half_a_character_in_a_call_does_not_end_the_episode():
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "ls", "arguments": {"path": "\ud83d"}}}]}
    with in_turn((200, json.dumps({"choices": [{"message": message}]}), {})) as (url, _):
        assert (await chat_at(url).complete(HELLO, TOOLS)).message.tool_calls[0].arguments == {"path": "\ufffd"}
