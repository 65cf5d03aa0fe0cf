"""Every config key with its default and its bounds, as small frozen sections.

Inner code is handed the one section that it needs. Defaults are the paper's where it gives one;
`docs/configuration.md` explains each key.
"""

from typing import Annotated, Literal, dataclass_transform

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

Fraction = Annotated[float, Field(ge=0, lt=1)]
UpToOne = Annotated[float, Field(ge=0, le=1)]
AboveZeroToOne = Annotated[float, Field(gt=0, le=1)]
_PROJECTIONS = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"


@dataclass_transform(frozen_default=True)
def _section(cls: type) -> type:
    return dataclass(frozen=True, config={"extra": "forbid", "allow_inf_nan": False})(cls)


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


@_section
class ModelSettings:
    path: str = ""
    step: NonNegativeInt = 0
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    remat: Literal["layers", "keep_matmuls", "none", "always"] = "layers"
    kernels: Literal["fused", "portable"] = "fused"
    thinking: bool = True


@_section
class LoraSettings:
    rank: NonNegativeInt = 0
    alpha: PositiveFloat = 32.0
    targets: Annotated[str, AfterValidator(_known_projections)] = _PROJECTIONS


@_section
class MeshSettings:
    data: PositiveInt = 1
    fsdp: NonNegativeInt = 0
    tensor: PositiveInt = 1
    expert: PositiveInt = 1
    sequence: PositiveInt = 1


@_section
class TaskSettings:
    train: str = ""
    score_formula: Literal["wrapper", "bench"] = "wrapper"
    grader: str = ""
    grader_seconds: PositiveFloat = 120.0


@_section
class HarnessSettings:
    train: str = "train18"
    heldout: str = "heldout18"
    wording: str = ""
    rename_parameters: bool = True
    compact_after_c1: PositiveInt = 5
    compact_after_c2: PositiveInt = 2
    compact_at: AboveZeroToOne = 0.8
    components: str = ""
    space: str = ""


@_section
class ToolSettings:
    command_seconds: PositiveFloat = 60.0
    max_output_chars: Annotated[int, Field(ge=200)] = 12_000
    search: str = ""
    fetch: bool = False
    extra: str = ""


@_section
class ScheduleSettings:
    kind: Literal["nearest", "random", "repeat", "even", "uniform", "bandit"] = "nearest"
    repeats: PositiveInt = 2
    ties: Literal["random", "first"] = "random"
    plugin: str = ""


@_section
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


@_section
class RolloutSettings:
    group_size: PositiveInt = 8
    max_turns: PositiveInt = 50
    max_new_tokens: PositiveInt = 8192
    max_prompt_tokens: PositiveInt = 8192
    max_response_tokens: PositiveInt = 32_768
    max_seconds: PositiveFloat = 900.0
    temperature: PositiveFloat = 1.0
    top_p: Annotated[float, AfterValidator(_whole_distribution)] = 1.0
    concurrency: PositiveInt = 64
    ray: str = ""
    chat: str = ""
    max_dead_leaves: NonNegativeInt = 16


@_section
class SandboxSettings:
    kind: Literal["bubblewrap", "podman", "docker"] = "bubblewrap"
    image: str = ""
    runtime: str = ""
    network: bool = False
    memory_mb: Annotated[int, Field(ge=64)] = 2048
    disk_mb: PositiveInt = 256
    processes: Annotated[int, Field(ge=8)] = 128
    mounts: str = ""
    plugin: str = ""


@_section
class EngineSettings:
    cache_gb: PositiveFloat = 2.0
    max_batch: PositiveInt = 64
    tensor: NonNegativeInt = 0
    deterministic: bool = False
    plugin: str = ""


@_section
class SglangSettings:
    servers: str = ""
    exports: str = ""
    seconds: PositiveFloat = 1800.0
    chips: NonNegativeInt = 0
    tensor: PositiveInt = 1

    def __post_init__(self) -> None:
        if self.chips % self.tensor:
            raise ValueError(f"sglang.tensor={self.tensor} must divide sglang.chips={self.chips}")


@_section
class LossSettings:
    algorithm: Literal["grpo", "dr_grpo", "ppo"] = "grpo"
    clip_low: Fraction = 0.2
    clip_high: NonNegativeFloat = 0.28
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    kl: NonNegativeFloat = 0.0
    entropy: NonNegativeFloat = 0.0
    advantage_std: Literal["population", "sample"] = "population"
    advantage_epsilon: PositiveFloat = 1e-6
    summary_weight: NonNegativeFloat = 0.0
    subagent_weight: NonNegativeFloat = 0.0
    dead_weight: NonNegativeFloat = 0.0


@_section
class PpoSettings:
    gamma: UpToOne = 1.0
    gae_lambda: UpToOne = 1.0
    whiten: bool = True
    form: Literal["paths", "tree"] = "paths"
    value_clip: PositiveFloat = 0.5
    critic_learning_rate: PositiveFloat = 1e-5
    critic_warmup_steps: NonNegativeInt = 0


@_section
class OptimizerSettings:
    learning_rate: PositiveFloat = 1e-6
    warmup_steps: NonNegativeInt = 0
    decay_steps: NonNegativeInt = 0
    b1: Fraction = 0.9
    b2: Fraction = 0.98
    weight_decay: NonNegativeFloat = 0.01
    clip_norm: PositiveFloat = 1.0
    offload: bool = False


@_section
class TrainSettings:
    steps: PositiveInt = 300
    tasks_per_step: PositiveInt = 16
    staleness: NonNegativeInt = 0
    minibatches: PositiveInt = 1
    epochs: PositiveInt = 1
    row_tokens: NonNegativeInt = 0
    skip_flat_groups: bool = True
    profile: bool = False


@_section
class SftSettings:
    data: str = ""
    tools: str = ""
    min_reward: float = 0.5
    batch_size: PositiveInt = 32
    epochs: NonNegativeFloat = 0.0


@_section
class EvalSettings:
    tasks: str = ""
    limit: NonNegativeInt = 0
    runs: PositiveInt = 1
    every: NonNegativeInt = 0
    pass_score: float = 1.0
    retries: NonNegativeInt = 2
    behaviours: bool = False


@_section
class EndpointSettings:
    url: str = ""
    model: str = ""
    key_variable: str = "OPENAI_API_KEY"
    retries: NonNegativeInt = 5
    seconds: PositiveFloat = 600.0


@_section
class JudgeSettings(EndpointSettings):
    key_variable: str = "JUDGE_API_KEY"
    concurrency: PositiveInt = 8
    max_chars: Annotated[int, Field(ge=2000)] = 400_000
    images: bool = True


@_section
class CheckpointSettings:
    every: PositiveInt = 10
    keep: PositiveInt = 3
    keep_every: NonNegativeInt = 0


@_section
class WandbSettings:
    project: str = ""


@_section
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
