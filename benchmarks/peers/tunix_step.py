"""Tunix's side of whole GRPO steps: its agentic learner, tool agent and own sampler. Written for google-tunix 0.1.7."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from peers import step
from peers.cases import UnavailableError
from peers.duel import Setup
from peers.step import GROUP_SIZE, MAX_NEW_TOKENS, TASKS_PER_STEP, TURNS, Step, words

RESPONSE_TOKENS = 384  # Tunix pads every response to this length, so it is as short as the episodes allow.
PROMPT_BUCKET = 128
_EPISODES = TASKS_PER_STEP * GROUP_SIZE
_SYSTEM = {"role": "system", "content": words(step.SYSTEM_WORDS, "system")}
_SCHEMA = {"type": "function", "function": dataclasses.asdict(step.LookUp.spec)}


def tunix(setup: Setup) -> Iterator[Step]:
    """With no checkpointing, no KL term, and one group in each pass, the least that Tunix takes."""
    try:
        import tunix as api
    except ImportError as error:
        raise UnavailableError(f"google-tunix cannot be imported: {error}.") from error
    import transformers
    from tunix.rl.agentic.agents.tool_agent import ToolAgent
    from tunix.rl.agentic.environments.tool_environment import ToolEnvironment

    reply_lengths: list[int] = []
    calls: list[str] = []
    template = _Template(transformers.AutoTokenizer.from_pretrained(setup.model))
    cluster = _cluster(setup, template, reply_lengths)
    config = api.AgenticGRPOConfig(
        num_generations=GROUP_SIZE,
        max_response_length=RESPONSE_TOKENS,
        max_concurrency=2 if setup.platform == "cpu" else _EPISODES,  # Its sampler does not batch episodes.
        loss_agg_mode="token-mean",
        epsilon_high=0.28,
        beta=0.0,
    )

    class Agent(ToolAgent):
        def _init_messages(self, system_prompt: str) -> None:
            self._messages = [_SYSTEM]  # The template lists the tool.

    class Environment(ToolEnvironment):
        def _initial_observation(self) -> str:
            return self.task["prompts"].item()

    def rewards(completions: Sequence[str], **_: Any) -> list[float]:
        return [step.reward([first_reply]) for first_reply in completions]

    rules = {"tool_map": {"look_up": _tool(calls)}, "max_steps": TURNS}
    learner = api.AgenticGRPOLearner(
        cluster, config, rewards, template, agent_class=Agent, env_class=Environment, env_kwargs=rules
    )

    def batches(step_done: Callable[[Step], None]) -> Iterator[dict[str, list[str]]]:
        """The learner asks for a batch when the last step is over. Its threads end only when the batches do."""
        tasks = iter(step.Tasks("").ids())
        with contextlib.suppress(SystemExit):
            while batch := list(itertools.islice(tasks, TASKS_PER_STEP)):
                yield {"prompts": [words(step.TASK_WORDS, task) for task in batch]}
                # The public metrics are a step behind.
                norms, mean = cluster.actor_trainer._prev_buffered_train_metrics.additional_metrics["grad_norm"]
                # The last turn's call is run too, though the model never sees its result.
                step_done(Step(sum(reply_lengths) / _EPISODES, len(calls) / _EPISODES - 1, float(mean(norms))))
                reply_lengths.clear()
                calls.clear()

    return step.stepwise(lambda step_done: learner.train(batches(step_done)))


@dataclasses.dataclass
class _Template:
    """The model's own chat template, as on the other sides. Tunix's Qwen parser would write longer prompts."""

    tokenizer: Any

    def parse(self, messages: list[dict[str, str]], add_generation_prompt: bool, **_: Any) -> str:
        tools = [_SCHEMA] if messages[0]["role"] == "system" else None
        return self.tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=add_generation_prompt, tokenize=False
        )


def _cluster(setup: Setup, template: _Template, reply_lengths: list[int]) -> Any:
    import jax
    import numpy as np
    import optax
    import tunix as api

    prompt = template.parse([_SYSTEM, {"role": "user", "content": words(step.TASK_WORDS, "any")}], True)
    # With an empty mesh the learner skips a forward pass that only feeds a diagnostic.
    mesh = jax.sharding.Mesh(np.empty((), object), ())
    training = api.RLTrainingConfig(
        actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(step.LEARNING_RATE)),
        mini_batch_size=TASKS_PER_STEP,
        train_micro_batch_size=1,
        eval_every_n_steps=step.STEPS,
        metrics_logging_options=None,  # Any options would start W&B.
    )
    rollout = api.RolloutConfig(
        max_prompt_length=len(template.tokenizer.encode(prompt)),  # All tasks are equally long.
        max_tokens_to_generate=RESPONSE_TOKENS,
        temperature=1.0,
        return_logprobs=True,
    )
    config = api.ClusterConfig(
        role_to_mesh=dict.fromkeys(api.Role, mesh),
        rollout_engine=_engine(reply_lengths),
        training_config=training,
        rollout_config=rollout,
    )
    return api.RLCluster(actor=_model(setup), tokenizer=template.tokenizer, cluster_config=config)


def _model(setup: Setup) -> Any:
    import jax.numpy as jnp
    from tunix.models.qwen3 import model, params

    saved = json.loads((setup.model / "config.json").read_text())
    config = model.ModelConfig(
        num_layers=saved["num_hidden_layers"],
        vocab_size=saved["vocab_size"],
        embed_dim=saved["hidden_size"],
        hidden_dim=saved["intermediate_size"],
        num_heads=saved["num_attention_heads"],
        head_dim=saved["head_dim"],
        num_kv_heads=saved["num_key_value_heads"],
        rope_theta=saved["rope_parameters"]["rope_theta"],
        norm_eps=saved["rms_norm_eps"],
        dtype=jnp.dtype(setup.dtype),
    )
    return params.create_model_from_safe_tensors(str(setup.model), config, dtype=jnp.float32)


def _engine(reply_lengths: list[int]) -> type:
    """The `vanilla` engine, with a fresh seed and a fixed limit for each reply.

    As it comes it uses one seed for all calls, so a group's episodes are equal and the gradient is zero. It also
    compiles again for each number of tokens that an episode has left.
    """
    from tunix.rl.rollout import base_rollout, vanilla_rollout

    seeds = itertools.count()

    def padded(length: int) -> int:
        return length + -length % PROMPT_BUCKET

    class Engine(vanilla_rollout.VanillaRollout):
        def __init__(self, rollout_actor: Any, tokenizer: Any, rollout_config: Any, **_: Any) -> None:
            shape = rollout_actor.config
            size = padded(rollout_config.max_prompt_length + RESPONSE_TOKENS) + MAX_NEW_TOKENS
            cache = base_rollout.CacheConfig(size, shape.num_layers, shape.num_kv_heads, shape.head_dim)
            super().__init__(rollout_actor, tokenizer, cache)
            self._encode = tokenizer.encode

        def generate(self, prompts: str, rollout_config: Any, **_: Any) -> Any:
            limits = {"max_prompt_length": padded(len(self._encode(prompts))), "max_tokens_to_generate": MAX_NEW_TOKENS}
            output = super().generate(prompts, dataclasses.replace(rollout_config, seed=next(seeds), **limits))
            reply_lengths.append(len(output.tokens[0]) + 1)  # It leaves out the token that ends the turn.
            return output

    return Engine


def _tool(calls: list[str]) -> type:
    from tunix.rl.agentic.tools.base_tool import BaseTool, ToolOutput

    class LookUp(BaseTool):
        def get_json_schema(self) -> dict[str, Any]:
            return _SCHEMA

        def apply(self, topic: str) -> ToolOutput:
            calls.append(topic)
            return ToolOutput(self.name, step.look_up(topic))

    return LookUp
