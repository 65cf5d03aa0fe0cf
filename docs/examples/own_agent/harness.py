"""The same agent in the trainer's own process, in place of agent.toml."""

import runpy
from pathlib import Path

import openai

import hs_jax

solve = runpy.run_path(str(Path(__file__).with_name("agent.py")))["solve"]  # Or import your package.


class InProcess:
    async def run(self, session: hs_jax.Session) -> hs_jax.Status:
        endpoint = await session.endpoint()
        async with openai.AsyncOpenAI(base_url=f"{endpoint.url}/v1", api_key=endpoint.key, timeout=None) as client:
            await solve(session.prompt, client)
        return hs_jax.Status.COMPLETED
