"""The extension points that docs/examples has no example of."""

import asyncio
import dataclasses

from hs_jax.acting.sandbox.bubblewrap import BubblewrapSandbox
from tests.support.scripted import ScriptedEngine, bash, call


class EchoEngine(ScriptedEngine):
    def __init__(self, folder):
        super().__init__(folder, lambda prompt: "Done." if "</tool_response>" in prompt else bash("echo $MARK"))

    def publish(self, weights, version):
        pass

    def close(self):
        pass


class MarkedSandbox(BubblewrapSandbox):
    async def run(self, argv, **options):
        return await super().run(argv, **options | {"env": {"MARK": "my sandbox"}})


class DiskFiller:
    async def run(self, session):
        async with asyncio.TaskGroup() as group:
            group.create_task(session.sandbox.run(["sh", "-c", "head -c 20M /dev/zero > big"], seconds=30))


class PoliteChat:
    def __init__(self, inner):
        self.inner, self.calls = inner, inner.calls
        self.count_tokens, self.fullness = inner.count_tokens, inner.fullness

    async def complete(self, messages, tools=(), role="main"):
        first = dataclasses.replace(messages[0], content=f"Please. {messages[0].content}")
        return await self.inner.complete([first, *messages[1:]], tools, role)


def look_twice(prompt):
    both = '<tool_call>{"name":"look",  "arguments":{"path":"\\u0061"}}</tool_call>\n' + call("look", path="b")
    return "All seen." if "</tool_response>" in prompt else f"<think>Hm.</think>Both. {both}"


class LookingEngine(EchoEngine):
    def __init__(self, folder):
        ScriptedEngine.__init__(self, folder, look_twice)
