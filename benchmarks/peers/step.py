"""Whole GRPO steps: sample episodes that call a tool, grade them, and update. Each trainer runs its own loop."""

import dataclasses
import queue
import random
import string
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import hs_jax
from hs_jax.core.trajectory.tree import token_ids
from peers.duel import OURS, Setup, torch_device
from peers.rates import Work, forward_flops

TASKS_PER_STEP, GROUP_SIZE, TURNS = 2, 8, 4
SYSTEM_WORDS, TASK_WORDS, OBSERVATION_WORDS = 100, 60, 20  # A word takes about two tokens.
MAX_NEW_TOKENS, MAX_PROMPT_TOKENS, MAX_RESPONSE_TOKENS = 128, 1024, 1024
LEARNING_RATE, STEPS = 1e-6, 1000


class Step(NamedTuple):
    """What a step did, for each episode."""

    sampled_tokens: float
    tool_calls: float
    gradient_norm: float


def words(count: int, seed: str) -> str:
    choose = random.Random(seed).choices
    return " ".join("".join(choose(string.ascii_lowercase, k=2)) for _ in range(count))


def look_up(topic: str) -> str:
    """Looks a topic up.

    Args:
        topic: What to look up.
    """
    return words(OBSERVATION_WORDS, topic)


def reward(replies: Sequence[str]) -> float:
    return zlib.crc32("".join(replies).encode()) / 2**32


def stepwise(train: Callable[[Callable[[Step], None]], None]) -> Iterator[Step]:
    """Runs a training loop in a thread, one step for each `next`. The loop calls its argument after every step."""
    results, go_on = queue.SimpleQueue(), queue.SimpleQueue()

    def step_done(step: Step) -> None:
        results.put(step)
        if not go_on.get():
            raise SystemExit

    def run() -> None:
        try:
            train(step_done)
        except Exception as error:
            results.put(error)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        while isinstance(result := results.get(), Step):
            yield result
            go_on.put(True)
        raise result
    finally:
        go_on.put(False)
        thread.join()


def ours(setup: Setup) -> Iterator[Step]:
    """With all that a run does: a sandbox for each episode, and every episode written to the workdir."""
    from hs_jax.jobs.training.rollouts import RolloutStream
    from hs_jax.learning.model.sharding import make_mesh

    config = {
        "model.path": str(setup.model),
        "model.dtype": setup.dtype,
        "tasks.train": f"{__file__}:Tasks",
        "harnesses.train": "base",
        "harnesses.components": f"{__file__}:one_tool",
        "schedule.repeats": 1,
        "train.steps": STEPS,
        "train.tasks_per_step": TASKS_PER_STEP,
        "train.row_tokens": 4096,
        "rollout.group_size": GROUP_SIZE,
        "rollout.max_turns": TURNS,
        "rollout.max_new_tokens": MAX_NEW_TOKENS,
        "rollout.max_prompt_tokens": MAX_PROMPT_TOKENS,
        "rollout.max_response_tokens": MAX_RESPONSE_TOKENS,
        "engine.max_batch": TASKS_PER_STEP * GROUP_SIZE,
        "engine.cache_gb": 0.25,
        "optimizer.learning_rate": LEARNING_RATE,
        "checkpoint.every": STEPS,
    }

    def train(step_done: Callable[[Step], None]) -> None:
        def warnings(stream: RolloutStream, data: Any, rows: Sequence[Mapping[str, Any]]) -> list[str]:
            # The last turn's call is run too, though the model never sees its result.
            calls = sum(message.role == "tool" for episode in data.episodes for message in episode.messages)
            count = len(data.episodes)
            step_done(Step(rows[-1]["tokens_trained"] / count, calls / count - 1, rows[-1]["gradient_norm"]))
            return []

        def on_one_device(settings: Any, architecture: Any, devices: Sequence[Any]) -> Any:
            return make_mesh(settings, architecture, devices[:1])  # As the peers.

        with (
            mock.patch.object(RolloutStream, "warnings", warnings),
            mock.patch("hs_jax.jobs.training.learner.make_mesh", on_one_device),
        ):
            hs_jax.train(hs_jax.load_config("base", config), setup.scratch / OURS)

    return stepwise(train)


class Tasks:
    name = "words"

    def __init__(self, argument: str) -> None:
        pass

    def ids(self) -> list[str]:
        return [str(number) for number in range(STEPS * TASKS_PER_STEP)]

    def load(self, task_id: str) -> hs_jax.Task:
        return hs_jax.Task(task_id, words(TASK_WORDS, task_id), _grade)


async def _grade(task: hs_jax.Task, sandbox: hs_jax.Sandbox, transcript: Sequence[hs_jax.Message]) -> hs_jax.Grade:
    return hs_jax.Grade(reward([message.content for message in transcript if message.role == "assistant"]))


class LookUp:
    _topic = {"type": "string", "description": "What to look up."}  # noqa: RUF012
    spec = hs_jax.ToolSpec(
        "look_up", "Looks a topic up.", {"type": "object", "properties": {"topic": _topic}, "required": ["topic"]}
    )

    async def __call__(self, arguments: Mapping[str, Any], sandbox: hs_jax.Sandbox) -> hs_jax.ToolResult:
        return hs_jax.ToolResult(look_up(**arguments))


def one_tool(blueprint: hs_jax.Blueprint) -> hs_jax.Blueprint:
    shown = dataclasses.replace(
        blueprint.tools[0], spec=LookUp.spec, tool=LookUp(), canonical_parameters={"topic": "topic"}
    )
    return dataclasses.replace(blueprint, system=(words(SYSTEM_WORDS, "system"),), tools=(shown,))


def trl(setup: Setup) -> Iterator[Step]:
    """GRPOTrainer's own tool loop, with no checkpointing, no KL term, and one row in each pass on a CPU."""
    import datasets
    import transformers
    from trl import GRPOConfig, GRPOTrainer

    on_cpu, episodes = torch_device(setup.platform) == "cpu", TASKS_PER_STEP * GROUP_SIZE
    rows = 1 if on_cpu else episodes
    system = {"role": "system", "content": words(SYSTEM_WORDS, "system")}
    prompts = [[system, {"role": "user", "content": words(TASK_WORDS, task)}] for task in Tasks("").ids()]
    config = GRPOConfig(
        output_dir=str(setup.scratch / "trl"),
        use_cpu=on_cpu,
        bf16=setup.dtype == "bfloat16",
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=episodes // rows,
        num_generations=GROUP_SIZE,
        max_tool_calling_iterations=TURNS - 1,
        max_completion_length=MAX_RESPONSE_TOKENS,
        loss_type="dapo",
        epsilon_high=0.28,
        beta=0.0,
        learning_rate=LEARNING_RATE,
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )

    def rewards(completions: Sequence[Sequence[Mapping[str, Any]]], **_: Any) -> list[float]:
        return [reward([m.get("content", "") for m in turns if m["role"] == "assistant"]) for turns in completions]

    def train(step_done: Callable[[Step], None]) -> None:
        class Report(transformers.TrainerCallback):
            def on_log(self, *_: Any, logs: Mapping[str, float], **__: Any) -> None:
                step_done(Step(logs["completions/mean_length"], logs["tools/call_frequency"], logs["grad_norm"]))

        data = datasets.Dataset.from_dict({"prompt": prompts})
        trainer = GRPOTrainer(str(setup.model), rewards, config, data, tools=[look_up], callbacks=[Report()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    return stepwise(train)


def difference(ours: Step, theirs: Step, setup: Setup) -> float:
    """Each trainer draws its own samples, so this compares only the amount of work."""
    if not (ours.tool_calls == theirs.tool_calls == TURNS - 1 and ours.gradient_norm > 0 and theirs.gradient_norm > 0):
        return float("inf")
    return abs(ours.sampled_tokens / theirs.sampled_tokens - 1)


def work(setup: Setup) -> Work:
    """The tokens sampled in the last step, which runs forward to sample, and forward and backward to train."""
    episodes = list(hs_jax.read_episodes(setup.scratch / OURS))[-TASKS_PER_STEP * GROUP_SIZE :]
    sampled = sum(len(call.tokens.sampled) for episode in episodes for call in episode.calls)
    sequences = [token_ids(episode.calls, len(episode.calls) - 1) for episode in episodes]
    return Work(sampled, 4 * forward_flops(setup.model, sequences, sampled))
