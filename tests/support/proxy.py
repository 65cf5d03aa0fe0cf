"""The proxy of `hs-jax serve` in the test's own event loop, and one conversation in each official client."""

import contextlib
import json
import socket

import anthropic
import openai
from google import genai

from hs_jax.acting.chat.template import load_template
from hs_jax.acting.proxy.server import serving
from hs_jax.jobs.serving.recorder import Recorder
from tests.support.scripted import settings_with

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
LOOK = {"name": "look", "description": "Look at a file."}


@contextlib.asynccontextmanager
async def served(model, engine, folder, overrides=None):
    recorder = Recorder(engine, load_template(model), settings_with(overrides), folder, lambda episode: None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with serving(listener, recorder.channel_of, {"/v1/reward": recorder.give_reward}):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", recorder


# Each asks, answers the calls in reverse order, and returns the last text, the calls' arguments and the last usage.


async def chat_completions(url, key, stream, prompt="Look."):
    messages, seen = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}], []
    tools = [{"type": "function", "function": LOOK | {"parameters": SCHEMA, "strict": True}}]
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        while True:
            request = {"model": "m", "messages": messages, "tools": tools, "temperature": 0, "top_p": 0.1}
            if stream:
                async with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                    answer = await events.get_final_completion()
            else:
                answer = await client.chat.completions.create(**request, max_tokens=1)
                type(answer).model_validate(answer.to_dict())
            reply = answer.choices[0].message
            if answer.choices[0].finish_reason == "stop":
                return reply.content, seen, (answer.usage.prompt_tokens, answer.usage.completion_tokens)
            messages.append(reply.to_dict())
            for call in reversed(reply.tool_calls):
                seen.append(json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": f"in {seen[-1]['path']}"})


async def responses(url, key, stream, prompt="Look."):
    """Streaming sends the whole history, and the other names the previous response."""
    items, seen, previous = [{"role": "user", "content": prompt}], [], {}
    tools = [LOOK | {"type": "function", "parameters": SCHEMA}]
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        while True:
            request = {"model": "m", "instructions": "Be brief.", "input": items, "tools": tools, "temperature": 0}
            if stream:
                async with client.responses.stream(**request) as events:
                    answer = await events.get_final_response()
                items = [*items, *(item.to_dict() for item in answer.output)]
            else:
                answer = await client.responses.create(**request, **previous)
                type(answer).model_validate(answer.to_dict())
                items, previous = [], {"previous_response_id": answer.id}
            if not (calls := [item for item in answer.output if item.type == "function_call"]):
                return answer.output_text, seen, (answer.usage.input_tokens, answer.usage.output_tokens)
            for call in reversed(calls):
                seen.append(json.loads(call.arguments))
                output = f"in {seen[-1]['path']}"
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})


async def messages(url, key, stream, prompt="Look."):
    history, seen, tools = [{"role": "user", "content": prompt}], [], [LOOK | {"input_schema": SCHEMA}]
    async with anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0) as client:
        while True:
            request = {"model": "m", "system": "Be brief.", "messages": history, "tools": tools}
            if stream:
                async with client.messages.stream(**request, max_tokens=1) as events:
                    answer = await events.get_final_message()
            else:
                count = await client.messages.count_tokens(**request)
                answer = await client.messages.create(**request, max_tokens=1)
                type(answer).model_validate(answer.to_dict())
                assert count.input_tokens == answer.usage.input_tokens
            if answer.stop_reason == "end_turn":
                return answer.content[-1].text, seen, (answer.usage.input_tokens, answer.usage.output_tokens)
            calls = [block for block in reversed(answer.content) if block.type == "tool_use"]
            seen += [call.input for call in calls]
            results = [{"type": "tool_result", "tool_use_id": c.id, "content": f"in {c.input['path']}"} for c in calls]
            history += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": results}]


async def gemini(url, key, stream, prompt="Look."):
    config = {"system_instruction": "Be brief.", "tools": [{"function_declarations": [LOOK | {"parameters": SCHEMA}]}]}
    async with genai.Client(api_key=key, vertexai=False, http_options={"base_url": url}).aio as client:
        chat, message, seen = client.chats.create(model="m", config=config | {"top_k": 1}), prompt, []
        while True:
            if stream:
                (answer,) = [chunk async for chunk in await chat.send_message_stream(message)]
            else:
                answer = await chat.send_message(message)
            if not answer.function_calls:
                usage = answer.usage_metadata
                return answer.text, seen, (usage.prompt_token_count, usage.candidates_token_count)
            calls = answer.function_calls[::-1]
            seen += [call.args for call in calls]
            results = [{"id": c.id, "name": c.name, "response": {"output": f"in {c.args['path']}"}} for c in calls]
            message = [genai.types.Part(function_response=result) for result in results]


CLIENTS = [chat_completions, responses, messages, gemini]
