"""The parts of ATIF v1.0 to v1.8 that we read. Token ids are not among them, as they may be any tokenizer's."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from hs_jax.core.trajectory.messages import ToolSpec, tool_spec
from hs_jax.core.trajectory.tree import CallRole

MINOR_VERSION = 8
OURS = "hs_jax"  # The key in an `extra` for what ATIF has no field for.


class _Model(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """Some writers put null where others leave a field out."""
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


class Source(_Model):
    path: str = ""


class Part(_Model):
    type: str
    text: str = ""
    source: Source = Source()


Content = Annotated[list[Part], BeforeValidator(lambda v: [{"type": "text", "text": v}] if isinstance(v, str) else v)]


class Tool(_Model):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = Field(None, validation_alias=AliasChoices("parameters", "input_schema"))

    @model_validator(mode="before")
    @classmethod
    def _unwrapped(cls, value: Any) -> Any:
        """Chat Completions nests a function. A provider's built-in tool has only a type."""
        return {"name": value.get("type")} | _function_of(value) if isinstance(value, dict) else value

    def spec(self) -> ToolSpec:
        return tool_spec(self.name, self.description, self.parameters)


def _function_of(tool: dict[str, Any]) -> dict[str, Any]:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


class CallMarks(BaseModel):
    arguments: Any = None  # If they were no object.
    canonical_name: str | None = None
    canonical_arguments: dict[str, Any] | None = None


class CallExtra(_Model):
    hs_jax: CallMarks = CallMarks()


class ToolUse(_Model):
    tool_call_id: str
    function_name: str
    arguments: dict[str, Any]
    extra: CallExtra = CallExtra()


class Reference(_Model):
    trajectory_id: str = ""
    trajectory_path: str = ""


class ResultExtra(_Model):
    hs_jax: dict[Literal["tool_call_id"], str] = {}  # ATIF can name only a call of the same step.


class Result(_Model):
    source_call_id: str | None = None
    content: Content | None = None
    subagent_trajectory_ref: list[Reference] = []
    extra: ResultExtra = ResultExtra()


class Observation(_Model):
    results: list[Result]


class Metrics(_Model):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class StepMarks(_Model):
    """A reply's place in the episode's tree of calls, and how it ended."""

    call: int | None = None
    parent: int | None = None
    follows: int | None = None
    role: CallRole | None = None
    dead: bool = False
    truncated: bool = False
    unparsed_calls: int = 0
    in_thought: bool = False
    unsent: bool = False  # The step's message is a remark of the export, which no model saw.
    tools: list[Tool] | None = None  # From here on.


class ContextManagement(_Model):
    boundary: str = ""


class StepExtra(_Model):
    hs_jax: StepMarks = StepMarks()
    context_management: ContextManagement | None = None
    is_sidechain: bool = False  # Harbor puts the steps of Claude Code's sub-agents among the main agent's.
    agent_id: Any = None


class Step(_Model):
    source: Literal["system", "user", "agent"]
    message: Content
    reasoning_content: str = ""
    tool_calls: list[ToolUse] = []
    observation: Observation = Observation(results=[])
    metrics: Metrics = Metrics()
    is_copied_context: bool = False
    llm_call_count: int = 1
    extra: StepExtra = StepExtra()


class Agent(_Model):
    name: str
    model_name: str = ""
    tool_definitions: list[Tool] = []


class Trajectory(_Model):
    schema_version: str = Field(f"ATIF-v1.{MINOR_VERSION}", pattern=r"^ATIF-v1\.[0-9]{1,4}$")
    trajectory_id: str = ""
    agent: Agent
    steps: list[Step]
    continued_trajectory_ref: str = ""
    subagent_trajectories: list["Trajectory"] = []
    extra: dict[str, Any] = {}

    @property
    def is_newer(self) -> bool:
        return int(self.schema_version.rpartition(".")[2]) > MINOR_VERSION
