"""Every config key with its default, its bounds and what it affects, as small frozen sections.

Inner code is handed the one section that it needs. Defaults are the paper's where it gives one;
`docs/configuration.md` explains each key.
"""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, dataclass_transform, get_type_hints

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from pydantic.dataclasses import dataclass

from hs_jax.core.effects import Effect
from hs_jax.core.redaction import redact
from hs_jax.core.trajectory.images import MOST_PIXELS

Fraction = Annotated[float, Field(ge=0, lt=1)]
UpToOne = Annotated[float, Field(ge=0, le=1)]
AboveZeroToOne = Annotated[float, Field(gt=0, le=1)]
_PROJECTIONS = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"
_CREDENTIAL_FIELD = re.compile(
    r'(secret|password|credentials?|authorization|(api|access|secret).?key|(?<!eos_|bos_|pad_|top_)token)":', re.I
)

_FREE, _STEER, _TRAINING, _EPISODES = Effect.FREE_ON_RESUME, Effect.STEERABLE, Effect.TRAINING, Effect.EPISODES
_FREE_OUTSIDE_STUDY = Effect.FREE_ON_RESUME | Effect.FIXED_IN_STUDY
_SECTION_EFFECTS: dict[type, tuple[Effect, ...]] = {}


@dataclass_transform(frozen_default=True)
def _section(*effects: Effect) -> Callable[[type], type]:
    """Each of its keys has `effects`, besides its own."""

    def make(cls: type) -> type:
        _SECTION_EFFECTS[cls] = effects
        return dataclass(frozen=True, config={"extra": "forbid", "allow_inf_nan": False})(cls)

    return make


def _whole_distribution(top_p: float) -> float:
    if top_p != 1:
        raise ValueError("only 1 is supported, since truncated sampling biases the policy gradient")
    return top_p


def split_list(text: str) -> list[str]:
    """The items of a comma-separated setting."""
    return [item.strip() for item in text.split(",") if item.strip()]


def _known_projections(targets: str) -> str:
    if not split_list(targets) or not set(split_list(targets)) <= set(split_list(_PROJECTIONS)):
        raise ValueError(f"name one or more of {_PROJECTIONS}")
    return targets


def _request_fields(given: Any) -> str:
    """In one spelling, so that a resume compares what they mean."""
    try:
        fields = json.loads(given or "{}") if isinstance(given, str) else given
        text = json.dumps(dict(**fields), sort_keys=True, allow_nan=False)
    except (ValueError, TypeError) as error:
        raise ValueError("""write a JSON object, such as {"top_p": 0.9, "temperature": null}""") from error
    if ours := [name for name in ("model", "messages", "tools", "stream", "n") if name in fields]:
        raise ValueError(f"{ours[0]} cannot be changed")
    if redact(text) != text or _CREDENTIAL_FIELD.search(text):
        raise ValueError("it holds a credential, which would be stored. Pass the key in the environment")
    return text if fields else ""


@_section()
class ModelSettings:
    path: str = ""
    step: NonNegativeInt = 0
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], _EPISODES] = "auto"
    remat: Annotated[Literal["layers", "keep_matmuls", "none", "always"], _FREE] = "layers"
    kernels: Annotated[Literal["fused", "portable"], _FREE] = "fused"
    thinking: Annotated[bool, _EPISODES] = True
    tool_syntax: Annotated[Literal["auto", "own", "hermes"], _EPISODES] = "auto"
    image_size: Annotated[int, Field(ge=0, le=4096), _EPISODES] = 0


@_section(_TRAINING)
class LoraSettings:
    rank: NonNegativeInt = 0
    alpha: PositiveFloat = 32.0
    targets: Annotated[str, AfterValidator(_known_projections)] = _PROJECTIONS


@_section(_FREE)
class MeshSettings:
    data: PositiveInt = 1
    fsdp: NonNegativeInt = 0
    tensor: PositiveInt = 1
    expert: PositiveInt = 1
    sequence: PositiveInt = 1


@_section()
class TaskSettings:
    train: Annotated[str, _FREE_OUTSIDE_STUDY | _TRAINING] = ""
    score_formula: Annotated[Literal["wrapper", "bench"], _EPISODES] = "wrapper"
    grader: Annotated[str, _EPISODES] = ""
    grader_seconds: Annotated[PositiveFloat, _EPISODES | _STEER] = 120.0
    user: Annotated[str, _EPISODES] = ""
    variables: Annotated[str, _EPISODES | Effect.ACCESS] = ""


@_section(_EPISODES)
class HarnessSettings:
    train: Annotated[str, _TRAINING] = "train18"
    heldout: Annotated[str, _FREE_OUTSIDE_STUDY] = "heldout18"
    wording: str = ""
    rename_parameters: bool = True
    compact_after_c1: PositiveInt = 5
    compact_after_c2: PositiveInt = 2
    compact_at: AboveZeroToOne = 0.8
    components: str = ""
    space: str = ""


@_section(_EPISODES)
class ToolSettings:
    command_seconds: Annotated[PositiveFloat, _STEER] = 60.0
    max_output_chars: Annotated[int, Field(ge=200), _STEER] = 12_000
    search: str = ""
    fetch: Annotated[bool, Effect.ACCESS] = False
    extra: str = ""
    builtin: str = "auto"


@_section(_TRAINING)
class ScheduleSettings:
    kind: Literal["nearest", "random", "repeat", "even", "uniform", "bandit"] = "nearest"
    repeats: PositiveInt = 2
    ties: Literal["random", "first"] = "random"
    plugin: str = ""


@_section(_TRAINING)
class BanditSettings:
    warmup_steps: NonNegativeInt = 30
    window: PositiveInt = 32
    transfer_weight: UpToOne = 0.5
    value_rate: AboveZeroToOne = 0.3
    exploration: NonNegativeFloat = 0.3
    temperature: PositiveFloat = 0.3
    floor: UpToOne = 0.15
    sketch_size: Annotated[int, Field(ge=1, le=1 << 20)] = 65_536
    sketch_layers: PositiveInt = 4
    sketch_rate: AboveZeroToOne = 0.3


@_section(_EPISODES)
class RolloutSettings:
    group_size: Annotated[PositiveInt, _TRAINING | _STEER] = 8
    max_turns: Annotated[PositiveInt, _STEER] = 50
    max_new_tokens: Annotated[PositiveInt, _STEER] = 8192
    max_prompt_tokens: Annotated[PositiveInt, _STEER] = 8192
    max_response_tokens: Annotated[PositiveInt, _STEER] = 32_768
    max_seconds: Annotated[PositiveFloat, _STEER] = 900.0
    temperature: Annotated[PositiveFloat, _STEER] = 1.0
    top_p: Annotated[float, AfterValidator(_whole_distribution)] = 1.0
    concurrency: Annotated[PositiveInt, _FREE] = 64
    ray: Annotated[str, _FREE | Effect.CLUSTER] = ""
    chat: str = ""
    max_dead_leaves: Annotated[NonNegativeInt, _STEER] = 16
    max_images: Annotated[PositiveInt, _STEER] = 100
    max_image_pixels: Annotated[int, Field(gt=0, le=MOST_PIXELS), _STEER] = 3840 * 2160


@_section(_EPISODES)
class SandboxSettings:
    kind: Literal["bubblewrap", "podman", "docker", "kubernetes"] = "bubblewrap"
    image: str = ""
    runtime: str = ""
    network: Annotated[bool, Effect.ACCESS] = False
    memory_mb: Annotated[int, Field(ge=64), _STEER] = 2048
    disk_mb: Annotated[PositiveInt, _STEER] = 256
    processes: Annotated[int, Field(ge=8), _STEER] = 128
    mounts: Annotated[str, Effect.ACCESS] = ""
    plugin: str = ""
    namespace: Annotated[str, Field(pattern="^[a-z0-9-]*$"), _FREE] = ""
    pod: Annotated[str, _FREE | Effect.ACCESS] = ""
    registry: Annotated[str, _FREE | Effect.ACCESS] = ""


@_section(_EPISODES)
class EngineSettings:
    cache_gb: Annotated[PositiveFloat, _FREE] = 2.0
    max_batch: Annotated[PositiveInt, _FREE] = 64
    tensor: Annotated[NonNegativeInt, _FREE] = 0
    deterministic: bool = False
    plugin: str = ""
    seconds: Annotated[PositiveFloat, _FREE] = 1800.0


@_section(_FREE)
class SglangSettings:
    servers: str = ""
    exports: str = ""
    seconds: PositiveFloat = 1800.0
    chips: NonNegativeInt = 0
    tensor: PositiveInt = 1

    def __post_init__(self) -> None:
        if self.chips % self.tensor:
            raise ValueError(f"sglang.tensor={self.tensor} must divide sglang.chips={self.chips}")


@_section(_TRAINING)
class LossSettings:
    algorithm: Literal["grpo", "dr_grpo", "ppo"] = "grpo"
    clip_low: Annotated[Fraction, _STEER] = 0.2
    clip_high: Annotated[NonNegativeFloat, _STEER] = 0.28
    importance_cap: Annotated[float, Field(ge=1), _STEER] = 2.0
    kl: Annotated[NonNegativeFloat, Effect.RL | _STEER] = 0.0
    entropy: Annotated[NonNegativeFloat, Effect.RL | _STEER] = 0.0
    advantage_std: Annotated[Literal["population", "sample"], _STEER] = "population"
    advantage_epsilon: Annotated[PositiveFloat, _STEER] = 1e-6
    summary_weight: Annotated[NonNegativeFloat, _STEER] = 0.0
    subagent_weight: Annotated[NonNegativeFloat, _STEER] = 0.0
    dead_weight: Annotated[NonNegativeFloat, _STEER] = 0.0


@_section(_TRAINING, _STEER)
class PpoSettings:
    gamma: UpToOne = 1.0
    gae_lambda: UpToOne = 1.0
    whiten: bool = True
    form: Literal["paths", "tree"] = "paths"
    value_clip: PositiveFloat = 0.5
    critic_learning_rate: PositiveFloat = 1e-5
    critic_warmup_steps: NonNegativeInt = 0


@_section(_TRAINING)
class OptimizerSettings:
    learning_rate: Annotated[PositiveFloat, _STEER] = 1e-6
    warmup_steps: Annotated[NonNegativeInt, _STEER] = 0
    decay_steps: Annotated[NonNegativeInt, _STEER] = 0
    b1: Fraction = 0.9  # Adam's correction of its moments assumes that these two never change.
    b2: Fraction = 0.98
    weight_decay: Annotated[NonNegativeFloat, _STEER] = 0.01
    clip_norm: Annotated[PositiveFloat, _STEER] = 1.0
    offload: Annotated[bool, _FREE] = False


@_section(_TRAINING)
class TrainSettings:
    steps: Annotated[PositiveInt, _FREE_OUTSIDE_STUDY] = 300
    tasks_per_step: PositiveInt = 16
    staleness: Annotated[NonNegativeInt, Effect.RL] = 0
    minibatches: Annotated[PositiveInt, Effect.RL | _STEER] = 1
    epochs: Annotated[PositiveInt, Effect.RL | _STEER] = 1
    refill: Annotated[NonNegativeInt, Effect.RL | _STEER] = 0
    row_tokens: Annotated[NonNegativeInt, _FREE] = 0
    skip_flat_groups: Annotated[bool, _FREE] = True
    profile: Annotated[bool, _FREE] = False
    replay_routes: Annotated[bool, Effect.RL | _STEER] = True


@_section(_TRAINING)
class SftSettings:
    data: Annotated[str, _FREE_OUTSIDE_STUDY] = ""
    tools: str = ""
    min_reward: float = 0.5
    batch_size: PositiveInt = 32
    epochs: Annotated[NonNegativeFloat, _FREE_OUTSIDE_STUDY] = 0.0


@_section(_FREE)
class EvalSettings:
    tasks: Annotated[str, _FREE_OUTSIDE_STUDY] = ""
    limit: Annotated[NonNegativeInt, _FREE_OUTSIDE_STUDY] = 0
    runs: Annotated[PositiveInt, _FREE_OUTSIDE_STUDY] = 1
    every: NonNegativeInt = 0
    pass_score: float = 1.0
    retries: NonNegativeInt = 2
    behaviours: bool = False


@_section()
class EndpointSettings:
    url: str = ""
    model: str = ""
    key_variable: Annotated[str, _FREE] = "OPENAI_API_KEY"
    retries: Annotated[NonNegativeInt, _FREE] = 5
    seconds: Annotated[PositiveFloat, _FREE] = 600.0
    body: Annotated[str, BeforeValidator(_request_fields)] = ""


@_section(_FREE)  # It is compared by fingerprint, once it has a say in a score.
class JudgeSettings(EndpointSettings):
    model: Annotated[str, _FREE_OUTSIDE_STUDY] = ""
    key_variable: str = "JUDGE_API_KEY"
    body: Annotated[str, BeforeValidator(_request_fields), _FREE_OUTSIDE_STUDY] = ""
    concurrency: PositiveInt = 8
    max_chars: Annotated[int, Field(ge=2000)] = 400_000
    images: bool = True


@_section(_FREE)
class CheckpointSettings:
    every: PositiveInt = 10
    keep: PositiveInt = 3
    keep_every: NonNegativeInt = 0
    best: str = ""


@_section(_FREE)
class WandbSettings:
    project: str = ""


@_section()
class Settings:
    seed: NonNegativeInt = 0
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    mesh: MeshSettings = MeshSettings()
    tasks: TaskSettings = TaskSettings()
    harnesses: HarnessSettings = HarnessSettings()
    tools: ToolSettings = ToolSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    bandit: BanditSettings = BanditSettings()
    rollout: RolloutSettings = RolloutSettings()
    sandbox: SandboxSettings = SandboxSettings()
    engine: EngineSettings = EngineSettings()
    sglang: SglangSettings = SglangSettings()
    loss: LossSettings = LossSettings()
    ppo: PpoSettings = PpoSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    train: TrainSettings = TrainSettings()
    sft: SftSettings = SftSettings()
    eval: EvalSettings = EvalSettings()
    endpoint: EndpointSettings = EndpointSettings()
    judge: JudgeSettings = JudgeSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    wandb: WandbSettings = WandbSettings()

    @property
    def engine_devices(self) -> int:
        """How many the embedded engine samples on."""
        return self.engine.tensor or self.mesh.tensor


def keys_with(effect: Effect) -> list[str]:
    """The keys that have any of the marks in `effect`."""
    return [
        f"{name}.{key}"
        for name, section in get_type_hints(Settings).items()
        for key, hint in get_type_hints(section, include_extras=True).items()
        if any(
            isinstance(mark, Effect) and mark & effect
            for mark in (*_SECTION_EFFECTS[section], *getattr(hint, "__metadata__", ()))
        )
    ]


def keys_free_on_resume(command: str) -> set[str]:
    """A command that does not train has no use for the keys of training either."""
    unused = Effect.TRAINING if command in ("eval", "serve") else Effect(0)
    return set(keys_with(Effect.FREE_ON_RESUME | unused))
