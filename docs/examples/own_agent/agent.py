"""An ordinary agent on the openai client, with one tool. It knows nothing of hs_jax."""

import asyncio
import json
import sys

import openai

ADD = {
    "name": "add",
    "description": "Add two numbers.",
    "parameters": {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}},
}


def add(arguments: str) -> str:
    try:
        numbers = json.loads(arguments)
        return str(numbers["a"] + numbers["b"])
    except (ValueError, TypeError, KeyError):
        return "Give two numbers, a and b."


async def solve(question: str, client: openai.AsyncOpenAI) -> str:
    messages = [{"role": "user", "content": question}]
    while True:
        completion = await client.chat.completions.create(
            model="policy", messages=messages, tools=[{"type": "function", "function": ADD}]
        )
        reply = completion.choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": add(call.function.arguments)})


if __name__ == "__main__":
    print(asyncio.run(solve(sys.stdin.read(), openai.AsyncOpenAI(timeout=None))))
