"""A task's `task.toml`, with Harbor's defaults, and what in it we cannot honour."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from hs_jax.core.errors import validated
from hs_jax.core.files.toml_tables import read_toml

_SIZE = re.compile(r"\s*([\d.]+)\s*([KMG])\s*", re.IGNORECASE)
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}


def _megabytes(size: Any) -> Any:
    return int(float(match[1]) * _MEGABYTES[match[2].upper()]) if (match := _SIZE.fullmatch(str(size))) else size


Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Size = Annotated[PositiveInt, BeforeValidator(_megabytes)]
Variables = dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Text]
NetworkMode = Literal["public", "no-network", "allowlist"]


class _Table(pydantic.BaseModel, extra="allow", allow_inf_nan=False):
    """Harbor passes over a key that it does not know. We keep it, to tell of it."""

    def unknown_keys(self, prefix: str = "") -> Iterator[str]:
        yield from (prefix + key for key in self.model_extra or ())
        for key, value in self:
            for part in value if isinstance(value, list) else [value]:
                yield from part.unknown_keys(f"{prefix}{key}.") if isinstance(part, _Table) else ()


class Healthcheck(_Table):
    command: str
    interval_sec: NonNegativeFloat = 5.0
    timeout_sec: PositiveFloat = 30.0
    start_period_sec: NonNegativeFloat = 0.0
    start_interval_sec: NonNegativeFloat = 5.0
    retries: NonNegativeInt = 3


class _Networked(_Table):
    network_mode: NetworkMode | None = None
    allowed_hosts: list[str] = []


class Agent(_Networked):
    timeout_sec: PositiveFloat | None = None
    user: Text = ""


class Verifier(_Networked):
    timeout_sec: PositiveFloat = 600.0
    user: Text = ""
    env: Variables = {}
    environment_mode: Literal["shared", "separate"] = "shared"
    environment: dict[str, Any] | None = None
    collect: list[Any] = []


class Solution(_Table):
    env: Variables = {}


class Environment(_Networked):
    docker_image: Annotated[str, Field(pattern=r"^(\w[\w.:/@-]*)?$")] = ""
    build_timeout_sec: PositiveFloat = 600.0
    os: str = "linux"
    cpus: PositiveFloat | None = None
    memory_mb: Size | None = None
    storage_mb: Size | None = None
    gpus: NonNegativeInt = 0
    gpu_types: list[str] = []
    tpu: dict[str, Any] | None = None
    workdir: Annotated[str, Field(pattern=r"^(/[^\x00]*)?$")] = ""
    env: Variables = {}
    healthcheck: Healthcheck | None = None
    mcp_servers: list[Any] = []
    skills_dir: str = ""
    # Older spellings.
    allow_internet: bool = True
    memory: Size | None = None
    storage: Size | None = None

    @property
    def network(self) -> NetworkMode:
        return self.network_mode or ("public" if self.allow_internet else "no-network")


class Step(_Table):
    name: Annotated[str, Field(pattern=r"^[^/\x00.][^/\x00]*$")]
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    min_reward: float | dict[str, float] | None = None
    healthcheck: Healthcheck | None = None
    artifacts: Any = None


class TaskConfig(_Table):
    metadata: dict[str, Any] = {}
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    environment: Environment = Environment()
    solution: Solution = Solution()
    steps: list[Step] = []
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"
    # These have no say in a score.
    schema_version: Any = None
    version: Any = None
    task: Any = None
    source: Any = None
    artifacts: Any = None

    def unsupported(self) -> list[str]:
        """Each as something that the task needs."""
        environment, verifiers = self.environment, [self.verifier, *(step.verifier for step in self.steps)]
        phases = [*verifiers, self.agent, *(step.agent for step in self.steps)]
        modes = {environment.network, *filter(None, (phase.network_mode for phase in phases))}
        wanted = {
            f"the system {environment.os}": environment.os.lower() != "linux",
            "a GPU or a TPU": environment.gpus or environment.tpu,
            "MCP servers of its own": environment.mcp_servers,
            "a network allowlist": "allowlist" in modes,
            "another network for each phase": len(modes - {"allowlist"}) > 1,
            "a separate verifier": any(
                v.environment_mode == "separate" or v.environment is not None for v in verifiers
            ),
            "collect hooks": any(verifier.collect for verifier in verifiers),
        }
        return [need for need, is_wanted in wanted.items() if is_wanted]


def read_config(path: Path) -> TaskConfig:
    return validated(TaskConfig.model_validate, read_toml(path), f"{path} is not a Harbor task's config.")
