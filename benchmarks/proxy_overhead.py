"""What the proxy adds to a call with a long history: `python benchmarks/proxy_overhead.py`.

The engine answers at once, so a call's whole round trip over loopback is overhead: HTTP on both sides, reading the
request, finding its parent, tokenising what is new, recording, and streaming the reply.
"""

import argparse
import asyncio
import json
import socket
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

from hs_jax.acting.chat.template import load_template
from hs_jax.acting.chat.tokenise import Tokeniser
from hs_jax.acting.proxy.server import serving
from hs_jax.acting.proxy.wire import Json
from hs_jax.core.files.models import find_model
from hs_jax.core.protocols import Sample, SampleRequest
from hs_jax.core.settings import RolloutSettings, Settings
from hs_jax.core.trajectory.messages import Message, ToolCall
from hs_jax.jobs.serving.recorder import Recorder

PROSE = "The quick brown fox jumps over the lazy dog, and then it rests for a while. "
SYSTEM, RESULT = PROSE * 200, PROSE * 20
SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": PROSE}}}
TOOLS = [{"name": f"tool{number}", "description": PROSE * 10} for number in range(24)]
ARGUMENTS = {"path": "notes.txt"}


def chat_completions(ids: list[str]) -> Json:
    messages: list[Json] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Go"}]
    for call_id in ids:
        call = {"id": call_id, "function": {"name": "tool0", "arguments": json.dumps(ARGUMENTS)}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": RESULT},
        ]
    return {"messages": messages, "tools": [{"function": tool | {"parameters": SCHEMA}} for tool in TOOLS]}


def responses(ids: list[str]) -> Json:
    items: list[Json] = [{"role": "user", "content": "Go"}]
    for call_id in ids:
        items += [
            {"type": "function_call", "call_id": call_id, "name": "tool0", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": call_id, "output": RESULT},
        ]
    tools = [tool | {"type": "function", "parameters": SCHEMA} for tool in TOOLS]
    return {"instructions": SYSTEM, "input": items, "tools": tools}


def messages(ids: list[str]) -> Json:
    history: list[Json] = [{"role": "user", "content": "Go"}]
    for call_id in ids:
        history += [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": call_id, "name": "tool0", "input": ARGUMENTS}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": RESULT}]},
        ]
    return {"system": SYSTEM, "messages": history, "tools": [tool | {"input_schema": SCHEMA} for tool in TOOLS]}


def gemini(ids: list[str]) -> Json:
    contents: list[Json] = [{"role": "user", "parts": [{"text": "Go"}]}]
    for call in ({"id": call_id, "name": "tool0"} for call_id in ids):
        contents += [
            {"role": "model", "parts": [{"functionCall": call | {"args": ARGUMENTS}}]},
            {"role": "user", "parts": [{"functionResponse": call | {"response": {"output": RESULT}}}]},
        ]
    tools = [{"functionDeclarations": [tool | {"parametersJsonSchema": SCHEMA} for tool in TOOLS]}]
    return {"systemInstruction": {"parts": [{"text": SYSTEM}]}, "contents": contents, "tools": tools}


ROUTES = {
    "/v1/chat/completions": chat_completions,
    "/v1/responses": responses,
    "/v1/messages": messages,
    "/v1beta/models/policy:streamGenerateContent": gemini,
}


class InstantEngine:
    def __init__(self, ids: list[int]) -> None:
        self._sample = Sample(tuple(ids), (0.0,) * len(ids), 0)

    async def generate(self, request: SampleRequest) -> Sample:
        return self._sample


async def measure(model: str, tokens: int, calls: int) -> None:
    template = load_template(find_model(model, weights=False))
    template.context_tokens = 1 << 20  # Only its tokenizer is used.
    reply = Message("assistant", "", tool_calls=(ToolCall("", "tool0", ARGUMENTS),))
    engine = InstantEngine(template.text.encode(Tokeniser(template).reply(reply, has_tools=True)))
    settings = Settings(rollout=RolloutSettings(max_response_tokens=1 << 20))
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        recorder = Recorder(engine, template, settings, Path(folder), print)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with serving(listener, recorder.channel_of), aiohttp.ClientSession(url) as client:

            async def timed_call(path: str, body: Json, key: str) -> float:
                data, start = json.dumps(body | {"stream": True}).encode(), time.perf_counter()
                async with client.post(path, data=data, headers={"x-api-key": key}, raise_for_status=True) as response:
                    await response.read()
                return (time.perf_counter() - start) * 1000

            for path, body_of in ROUTES.items():
                record, ids, times = recorder.channel_of(path).chat.calls, [], []
                while len(times) < calls:
                    milliseconds = await timed_call(path, body_of(ids), path)
                    ids.append(record[-1].reply.message.tool_calls[0].id)
                    times += [milliseconds] * (record[-1].reply.prompt_tokens >= tokens)
                first, last = (record[index].reply.prompt_tokens for index in (-calls, -1))
                unseen = await timed_call(path, body_of(ids[:-calls]), f"another {path}")
                print(
                    f"{body_of.__name__:16}  {first} to {last} tokens, from turn {len(ids) - calls + 1}: median "
                    f"{statistics.median(times):.1f} ms, worst {max(times):.1f} ms; all of it new: {unseen:.0f} ms"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=30_000)
    parser.add_argument("--calls", type=int, default=20)
    asyncio.run(measure(**vars(parser.parse_args())))
