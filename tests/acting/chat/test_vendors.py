"""Stand-ins for servers that differ from OpenAI's, in the words of their documents and bug reports."""

import asyncio
import contextlib
import dataclasses
import json

import pytest

from hs_jax.acting.chat.endpoint import OpenAIEndpoint
from hs_jax.acting.chat.factory import make_budget, make_chat
from hs_jax.acting.ray.relay import open_relay
from hs_jax.acting.tasks.judge import EndpointJudge
from hs_jax.core.errors import ContextOverflowError, EngineError, UserError
from hs_jax.core.protocols import LimitReachedError, ReplyRequest
from hs_jax.core.settings import EndpointSettings, JudgeSettings
from hs_jax.core.trajectory.episode import UNSCORED, Episode, Status
from hs_jax.core.trajectory.messages import Message, ToolCall, ToolSpec
from hs_jax.core.trajectory.store import episode_line
from tests.support.endpoint import answer, completion, error, serving
from tests.support.scripted import settings_with

HELLO, TOOLS = [Message("user", "Hello")], [ToolSpec("ls", "", {})]
CALL = {"id": "a-1", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
SIGNED = CALL | {"extra_content": {"google": {"thought_signature": "sealed"}}}


@pytest.fixture(scope="module")
def server():
    """Yields a function that gives a chat and its requests. Answers come in turn, and the last for ever."""
    script, defaults = [], settings_with({})

    def respond(body):
        step = script.pop(0) if len(script) > 1 else script[0]
        return step(body) if callable(step) else step

    def start(*answers, body="", temperature=1.0, through=lambda endpoint: endpoint):
        script[:], requests[:] = answers, []
        endpoint = OpenAIEndpoint(dataclasses.replace(defaults.endpoint, url=url, retries=1, body=body))
        budget = make_budget(None, dataclasses.replace(defaults.rollout, temperature=temperature))
        return make_chat(through(endpoint), None, budget, 0), requests

    with serving(respond) as (url, requests):
        yield start


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(0))


def after(message):
    results = [Message("tool", "", tool_call_id=call.id) for call in message.tool_calls]
    return [*HELLO, message, *(results or HELLO)]


async def two_turns(chat, rewrite=lambda message: message):
    first = await chat.complete(HELLO, TOOLS)
    return await chat.complete(after(rewrite(first.message)), TOOLS)


def as_an_agent_echoes_it(message):
    calls = tuple(ToolCall(call.id.replace("-", ""), call.name, call.arguments) for call in message.tool_calls)
    return Message("assistant", message.content, tool_calls=calls)


@pytest.mark.parametrize("rewrite", [lambda message: message, as_an_agent_echoes_it])
@pytest.mark.parametrize(
    "added",
    [
        {"tool_calls": [SIGNED, CALL | {"id": "b"}]},
        {"reasoning_content": " Hm.\n"},
        {"reasoning_content": ""},
        {"reasoning": "Hm.", "reasoning_details": [{"type": "reasoning.encrypted", "data": "sealed"}]},
        {"thinking_blocks": [{"type": "thinking", "signature": "sealed"}], "tool_calls": [CALL | {"seal": "sealed"}]},
    ],
)
async def test_what_a_server_added_to_its_reply_goes_back_and_is_not_stored(server, added, rewrite):
    given = {"content": "Look.", "tool_calls": [CALL]} | added
    chat, requests = server(answer(given | {"annotations": [], "refusal": None, "unset": None}), completion("Done."))
    await two_turns(chat, rewrite)
    echoed = json.loads(json.dumps(requests[1]["messages"][1]).replace('"a1"', '"a-1"'))
    assert echoed == given | {"role": "assistant"}
    episode = Episode(task="", harness="", step=0, rollout=0, seed=0, status=Status.COMPLETED, calls=tuple(chat.calls))
    assert not any(word in episode_line(episode) for word in ("sealed", "server_fields", "refused"))


async def test_a_signature_stays_with_its_call_when_another_is_deleted(server):
    chat, requests = server(answer({"tool_calls": [CALL | {"id": "b"}, SIGNED]}), completion("Done."))
    await two_turns(chat, lambda message: dataclasses.replace(message, tool_calls=message.tool_calls[1:]))
    assert requests[1]["messages"][1]["tool_calls"] == [SIGNED]


async def test_signatures_and_refusals_reach_a_ray_worker(server):
    with contextlib.ExitStack() as stack:
        answers = answer({"tool_calls": [SIGNED]}), answer({}, "content_filter")
        chat, requests = server(*answers, through=lambda engine: stack.enter_context(open_relay(engine, "127.0.0.1")))
        with pytest.raises(LimitReachedError):
            await two_turns(chat)
    assert requests[1]["messages"][1]["tool_calls"] == [SIGNED]


@pytest.mark.parametrize(
    ("refusal", "kept", "tries"),
    [
        (error(400, "'messages.1' : property 'reasoning' is unsupported"), {"reasoning_details"}, 4),
        (error(422, "body.messages.1.assistant.reasoning: Extra inputs are not permitted"), {"reasoning_details"}, 4),
        ((400, "", {}), set(), 5),
    ],
)
async def test_a_field_that_a_server_will_not_take_back_is_left_out(server, refusal, kept, tries):
    thinks = answer({"content": "Hi", "reasoning": "Hm.", "reasoning_details": [1]})
    chat, requests = server(lambda body: refusal if any("reasoning" in m for m in body["messages"]) else thinks)
    await chat.complete(after((await two_turns(chat)).message))
    assert (set(requests[-1]["messages"][1]) - {"role", "content"}, len(requests)) == (kept, tries)


async def test_reasoning_is_supplied_for_a_reply_that_came_without(server):
    refusal = error(400, "The `reasoning_content` in the thinking mode must be passed back to the API.")
    chat, requests = server(refusal, completion("Done."))
    await chat.complete(after(Message("assistant", "", "Hm.", (ToolCall("a", "ls", {}),))), TOOLS)
    assert [request["messages"][1].get("reasoning_content") for request in requests] == [None, "Hm."]


async def test_a_refusal_for_another_reason_is_shown_and_teaches_nothing(server):
    script = answer({"tool_calls": [SIGNED]}), error(400, "Bad luck."), error(400, "No signature."), completion("Hi")
    chat, requests = server(*script)
    with pytest.raises(EngineError, match="Bad luck"):
        await two_turns(chat)
    await chat.complete(after(chat.calls[0].reply.message), TOOLS)
    assert requests[-1]["messages"][1]["tool_calls"] == [SIGNED]


async def test_the_models_own_slips_do_not_spoil_the_history(server):
    calls = [CALL | {"id": str(name), "function": {"name": name, "arguments": "{}"}} for name in ("functions.ls", None)]
    chat, requests = server(
        answer({"reasoning_content": "Hm"}, "length"), completion("Hi"), answer({"tool_calls": calls})
    )
    await two_turns(chat)
    await two_turns(chat)
    assert requests[1]["messages"][1]["content"] == "(nothing)"
    assert [call["function"]["name"] for call in requests[3]["messages"][1]["tool_calls"]] == ["functions_ls", "_"]


async def test_reasoning_may_be_a_part_of_the_content(server):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Hi"}]
    chat, _ = server(answer({"content": parts}))
    assert (await chat.complete(HELLO)).message == Message("assistant", "Hi", "Hm.")


@pytest.mark.parametrize(
    ("body", "sent"),
    [
        ("", {"temperature": 1, "max_tokens": 8192}),
        ('{"temperature": null, "top_p": 0.9, "a": {"b": null}}', {"top_p": 0.9, "a": {"b": None}, "max_tokens": 8192}),
        ('{"max_completion_tokens": 5, "temperature": 0}', {"temperature": 0, "max_completion_tokens": 5}),
    ],
)
async def test_only_what_is_needed_is_sent_and_the_user_has_the_last_word(server, body, sent):
    chat, requests = server(completion("Hi"), body=body)
    await chat.complete(HELLO)
    assert {key: requests[0][key] for key in requests[0].keys() - {"model", "messages", "authorization"}} == sent


@pytest.mark.parametrize("key", ["endpoint.body", "judge.body"])
@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        *((text, "JSON object") for text in ("top_p=1", "[]", "null", '{"a": NaN}')),
        ('{"stream": true}', "stream cannot be changed"),
        *((f'{{"{name}": "hidden"}}', "credential") for name in ("aws_secret_access_key", "azure_ad_token")),
        *((text, "credential") for text in ('{"a": {"api_key": "hidden"}}', '{"user": "hidden-in-a-variable"}')),
    ],
)
def test_fields_that_cannot_be_sent_or_stored_are_refused(key, body, complaint, monkeypatch):
    monkeypatch.setenv("MY_KEY", "hidden-in-a-variable")
    with pytest.raises(UserError, match=f"{key}: .*{complaint}") as raised:
        settings_with({key: body})
    assert "hidden" not in str(raised.value)


async def test_a_temperature_that_is_refused_goes_unsaid_only_if_it_is_the_default(server):
    def claude(body):
        return error(400, "`temperature` is deprecated for this model.") if "temperature" in body else completion("Hi")

    chat, requests = server(claude)
    await two_turns(chat)
    assert ["temperature" in request for request in requests] == [True, False, False]
    with pytest.raises(EngineError, match="deprecated"):
        await server(claude, temperature=0.5)[0].complete(HELLO)


@pytest.mark.parametrize(
    "too_long",
    [
        error(400, "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens). Use a shorter input."),
        error(400, "Input length 131393 exceeds the maximum allowed input length of 131040 tokens."),
        error(400, "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)."),
        error(400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens."),
        error(400, "Please reduce the length of the messages or completion."),
        error(400, "Input is too long for requested model."),
        error(400, "Range of input length should be [1, 30720]"),
        error(400, "Your request exceeded model token limit: 262144"),
        error(400, "prompt token count of 70000 exceeds the limit of 64000"),
        error(400, "Input tokens exceed the configured limit of 272000 tokens."),
        error(400, "Invalid 'messages[3].content': string too long."),
        error(400, "max_tokens must be at least 1, got -53."),
        error(429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 45000."),
        error(500, "the request exceeds the available context size, try increasing it"),
        error(200, "This endpoint's maximum context length is 8192 tokens.", code=400),
        answer({}, "error", error={"code": 502, "message": "prompt is too long: 213462 tokens > 200000 maximum"}),
    ],
)
async def test_too_long_in_any_servers_words_is_the_policys_doing(server, too_long):
    chat, requests = server(completion("Hi"), too_long)
    with pytest.raises(ContextOverflowError):
        await two_turns(chat)
    assert len(requests) == 2


@pytest.mark.parametrize(
    "failure",
    [
        error(200, "Provider returned error", code=502),
        error(200, "Slow down", code="429"),
        error(200, "Too many tokens, please wait before trying again.", code="throttled"),
        error(200, "The content filter is down.", code=500),
        error(500, "CUDA out of memory. Try lowering max_model_len."),
        error(200, "Monthly token limit reached for this key."),
        (200, '{"error": "overloaded"}', {}),
        (200, '{"choices": [], "prompt_filter_results": [{"content_filter_results": {}}]}', {}),
        (200, '{"choices": null, "base_resp": {"status_code": 1000}}', {}),
        (200, "\n \n", {}),
        (200, '{"choices": [{"message": {"content": "The context length of', {}),
        answer({"content": ""}, None),
        answer({"content": "The context length of"}, "error"),
        answer({"content": "Half"}, "insufficient_system_resource"),
        answer({"content": "Half"}, error={"message": "Provider disconnected"}),
    ],
)
async def test_a_failure_under_status_200_is_tried_again(server, failure):
    assert (await server(failure, completion("Hi"))[0].complete(HELLO)).message.content == "Hi"
    with pytest.raises(EngineError, match="failed 2 times"):
        await server(failure)[0].complete(HELLO)


@pytest.mark.parametrize("failure", [error(200, "No credits.", code=402), error(403, "Your account was flagged.")])
async def test_a_failure_that_will_not_pass_is_named_at_once(server, failure):
    chat, requests = server(failure)
    with pytest.raises(EngineError, match=r"credits|account"):
        await chat.complete(HELLO)
    assert len(requests) == 1


async def test_a_page_that_blocks_the_way_to_a_server_is_no_refusal_by_its_model(server):
    with pytest.raises(EngineError, match="403"):
        await server((403, "<html>Blocked by your content filter", {}))[0].complete(HELLO)


async def test_a_server_that_refuses_a_greeting_is_not_used():
    with serving(lambda body: answer({}, "content_filter")) as (url, _):
        with pytest.raises(EngineError, match="greeting"):
            await OpenAIEndpoint(EndpointSettings(url=url, model="m")).greet(ReplyRequest(tuple(HELLO), (), 9, 1.0, 0))
        with pytest.raises(UserError, match="greeting"):
            await EndpointJudge(JudgeSettings(url=url, model="m")).check()


@pytest.mark.parametrize(
    ("refusal", "said"),
    [
        (answer({"content": "First, take", "tool_calls": [CALL]}, "content_filter"), "First, take"),
        (answer(None, "content_filter: PROHIBITED_CONTENT"), ""),
        (answer({}, "error", native_finish_reason="RECITATION"), ""),
        (answer({}, "sensitive"), ""),
        (answer({"refusal": "I will not."}), "I will not."),
        (error(400, "The response was filtered.", code="content_filter"), ""),
        (error(400, "Content Exists Risk"), ""),
        (error(403, "This model requires moderation. Your input was flagged for: rate limit"), ""),
        (error(200, "Output data may contain inappropriate content.", code="data_inspection_failed"), ""),
    ],
)
async def test_a_refusal_ends_the_episode_with_a_score_and_runs_nothing(server, refusal, said):
    chat, _ = server(refusal)
    with pytest.raises(LimitReachedError) as raised:
        await chat.complete(HELLO, TOOLS)
    assert raised.value.status not in {Status.COMPLETED, *UNSCORED}
    assert [(call.reply.message, call.reply.truncated) for call in chat.calls] == [(Message("assistant", said), True)]


@pytest.mark.parametrize(
    ("given", "truncated", "unparsed_calls"),
    [
        (answer({"content": "Half"}, "model_length"), True, 0),
        (answer({"content": "Half"}, "MAX_TOKENS"), True, 0),
        (answer({}, "model_context_window_exceeded"), True, 0),
        (answer(None, "function_call_filter: MALFORMED_FUNCTION_CALL"), False, 1),
        (answer({}, "error", native_finish_reason="MALFORMED_FUNCTION_CALL"), False, 1),
        (error(400, "Failed to call a function.", code="tool_use_failed", failed_generation="ls("), False, 1),
        (error(500, "error parsing tool call: raw='ls('"), False, 1),
    ],
)
async def test_a_reply_that_the_model_botched_is_a_reply(server, given, truncated, unparsed_calls):
    reply = await server(given)[0].complete(HELLO, TOOLS)
    assert (reply.truncated, reply.unparsed_calls) == (truncated, unparsed_calls)


async def test_a_harness_cannot_send_a_prefill(server):
    chat, requests = server(completion("Hi"))
    with pytest.raises(ValueError, match="prefill"):
        await chat.complete([*HELLO, Message("assistant", "Well,")])
    assert requests == []
