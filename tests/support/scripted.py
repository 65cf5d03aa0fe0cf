"""An engine that says what a test tells it to, and short ways to run an episode on it."""

import json

import tokenizers

from hs_jax.acting.rollout.episode import Environment, EpisodeSpec, run_episode
from hs_jax.core.config import load_config, settings_of
from hs_jax.core.protocols import Sample

END = "<|im_end|>"


class ScriptedEngine:
    """`script` is a list of replies, or a function of the prompt's text. A reply is text or ids."""

    def __init__(self, folder, script):
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.prompts = []
        self._script = script if callable(script) else lambda text: script[len(self.prompts) - 1]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids):
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    async def generate(self, request):
        self.prompts.append(list(request.prompt))
        reply = self._script(self.decode(request.prompt))
        ids = (self.encode(reply + END) if isinstance(reply, str) else reply)[: request.max_new_tokens]
        return Sample(tuple(ids), (-1.0,) * len(ids), 0)


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml_call(name, /, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def bash(command):
    return call("execute_bash", command=command)


def settings_with(overrides):
    return settings_of(load_config("base", overrides))


def episode_spec(model, task_folder, harness="S0T0O0C0W0", overrides=None, seed=0):
    s = settings_with(overrides)
    environment = Environment(str(task_folder), model, True, s.tasks, s.harnesses, s.tools, s.rollout, s.sandbox)
    return EpisodeSpec(f"{task_folder.parent.name}/{task_folder.name}", harness, 1, 0, seed, environment)


async def play(model, task_folder, script, harness="S0T0O0C0W0", overrides=None, seed=0):
    return await run_episode(episode_spec(model, task_folder, harness, overrides, seed), ScriptedEngine(model, script))


def observations(episode):
    return [message.content for message in episode.messages if message.role == "tool"]
