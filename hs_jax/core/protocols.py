"""The extension points, and the small vocabulary that they speak. See `docs/extending.md`."""

import math
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from random import Random
from typing import TYPE_CHECKING, Any, Protocol

from hs_jax.core.trajectory.episode import Grade, Status
from hs_jax.core.trajectory.images import Image, ImageSpan
from hs_jax.core.trajectory.messages import Message, Reply, ToolSpec
from hs_jax.core.trajectory.tree import Call, CallRole

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Float

# Sampling


@dataclass(frozen=True)
class SampleRequest:
    prompt: tuple[int, ...]
    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float
    seed: int
    group: str = ""  # For routing only: requests of one group share a prefix.
    routes_from: int = 0  # The caller has the experts of the tokens before this one.
    images: tuple[ImageSpan, ...] = ()  # Within `prompt`.


@dataclass(frozen=True)
class Sample:
    """`ids` includes the stop token. `logprobs` are those of the distribution that was sampled from."""

    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    weight_version: int
    routes: str = ""  # If recorded, by `pack_routes`: the experts of `(prompt + ids)[routes_from:-1]`.


class Engine(Protocol):
    """Token ids in, token ids out."""

    async def generate(self, request: SampleRequest) -> Sample: ...


class PolicyEngine(Engine, Protocol):
    """An engine as a run sees it, which gives it weights and closes it."""

    def publish(self, weights: Any, version: int) -> None:
        """Copies `weights.named_weights()`, which the caller may then overwrite, and samples from the copy."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class ReplyRequest:
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    max_new_tokens: int
    temperature: float
    seed: int


class TextEngine(Protocol):
    """Messages in, a message out. Its episodes have no token ids, so they serve evaluation and SFT only."""

    async def reply(self, request: ReplyRequest) -> Reply: ...


class Chat(Protocol):
    """Every model call of one episode passes through here, and is recorded in `calls`."""

    @property
    def calls(self) -> Sequence[Call]: ...

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), role: CallRole = "main"
    ) -> Reply:
        """Raises `ContextOverflowError` if no room is left for a reply."""

    def count_tokens(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> int: ...

    def fullness(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> float:
        """The share of the context that this request would take."""


# Acting


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    stdout: bytes
    stderr: bytes
    timed_out: bool = False
    clipped: bool = False  # Output passed the limit, and its middle is left out.


class LimitReachedError(Exception):
    """The episode cannot go on, for a reason that the policy can cause. It is graded as it stands."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status


class ImageLimitError(LimitReachedError):
    def __init__(self, reason: str) -> None:
        super().__init__(Status.IMAGE_LIMIT)
        self.args = (reason,)


class Sandbox(Protocol):
    """One episode's machine. Entering starts it; leaving destroys it, with all its processes and files."""

    workspace: str

    async def __aenter__(self) -> "Sandbox": ...

    async def __aexit__(self, *exception: object) -> None: ...

    async def run(
        self,
        argv: Sequence[str],
        *,
        seconds: float | None,
        stdin: bytes = b"",
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        """Runs a command, in the workspace by default. Calls may overlap, and cancelling one kills it."""

    async def listen(self, port: int) -> socket.socket:
        """A socket, held by the host, that accepts connections to 127.0.0.1:`port` inside. Only agents need it.

        A sandbox that shares its ports takes a free one instead, which `getsockname` tells.
        """

    async def stop_processes(self) -> None:
        """Returns once every process is gone, with the sandbox fit for grading even after a limit."""


@dataclass(frozen=True)
class ToolResult:
    text: str
    exit_code: int = 0
    images: tuple[Image, ...] = ()


class Tool(Protocol):
    spec: ToolSpec

    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        """`arguments` fit the schema. Raise `ToolError` to tell the model what went wrong."""


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """Where an agent reaches one episode's chat, in any vendor's API, and its tools, at `url + "/mcp"`."""

    url: str
    key: str
    context_tokens: int
    max_new_tokens: int


@dataclass(frozen=True, kw_only=True)
class Session:
    """What a harness is given for one prompt of an episode. It appends what happens to `transcript` as it goes."""

    prompt: str
    chat: Chat
    sandbox: Sandbox
    seed: int
    max_turns: int
    endpoint: Callable[[], Awaitable[Endpoint]]  # Starts the episode's proxy.
    tools: tuple[Tool, ...] = ()  # The task's own, and `tools.extra`.
    transcript: list[Message] = field(default_factory=list)


class Harness(Protocol):
    async def run(self, session: Session) -> Status: ...


@dataclass(frozen=True)
class ShownTool:
    """A tool under one harness's names. A distractor has no tool behind it."""

    spec: ToolSpec
    tool: Tool | None
    canonical_parameters: Mapping[str, str]


@dataclass(frozen=True)
class Compaction:
    keep_turns: int
    after_turns: int  # It fires when this many turns have piled up beyond those kept,
    at_fullness: float  # or when the context is this full.
    summary_file: str | None = None


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """All that varies between white-box harnesses. The agent loop runs any of them."""

    system: tuple[str, ...] = ()  # Paragraphs of the system prompt.
    tools: tuple[ShownTool, ...] = ()
    observe: Callable[[str, ToolResult, Random], str] = lambda name, result, random: result.text
    compaction: Compaction | None = None
    plans_first: bool = False
    check_every: int | None = None


class Component(Protocol):
    """One aspect of a white-box harness."""

    def __call__(self, blueprint: Blueprint, /) -> Blueprint: ...


# Tasks


@dataclass(frozen=True)
class File:
    path: str  # Relative to the workspace. One that ends in / is a folder, and has no content.
    content: bytes
    executable: bool = False
    modified: float = 0.0


@dataclass(frozen=True)
class FollowUp:
    """What the user says once the agent has answered. The files stay either way."""

    prompt: str
    new_conversation: bool = False


@dataclass(frozen=True)
class Task:
    id: str
    prompt: str
    grader: "Grader"
    _: KW_ONLY
    files: tuple[File, ...] = ()
    grader_files: tuple[File, ...] = ()  # Never in the sandbox while the agent works.
    solution: tuple[File, ...] = ()  # A reference solution: `solve.sh` and what it needs.
    workspace: str = "/root/workspace"  # If it is empty, no sandbox starts unless something runs a command.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    tools: tuple[Tool, ...] = ()  # Offered besides the harness's own.
    image: str = ""  # A container image, in place of `sandbox.image`.
    follow_ups: tuple[FollowUp, ...] = ()
    needs: tuple[str, ...] = ()  # Without one of these it is skipped: "network", or any other words as the reason.
    max_seconds: float = math.inf  # Its own time limit, which `rollout.max_seconds` caps.
    history: tuple[Message, ...] = ()  # What comes before the prompt: a system message, or earlier turns.


class Grader(Protocol):
    async def __call__(self, task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        """Called once the agent's processes are gone."""


class Suite(Protocol):
    name: str

    def ids(self) -> Sequence[str]: ...

    def load(self, task_id: str) -> Task: ...


# Scheduling


@dataclass(frozen=True)
class Assignment:
    task: str
    harness: str


@dataclass(frozen=True, kw_only=True)
class Feedback:
    step: int
    assignments: tuple[Assignment, ...]
    metrics: Mapping[str, Any]  # The step's row of metrics.jsonl.
    gradient_sketch: "Float[np.ndarray, 'size'] | None" = None  # With schedule.kind=bandit, if the policy was updated.


class Scheduler(Protocol):
    """Pure functions over a JSON state, which every checkpoint holds. Steps count from 1."""

    def initial_state(self) -> Any: ...

    def assign(self, step: int, state: Any) -> Sequence[Assignment]: ...

    def observe(self, state: Any, feedback: Feedback) -> Any: ...
