"""The record of one rollout."""

from dataclasses import dataclass, field
from enum import StrEnum

from hs_jax.core.trajectory.images import Image
from hs_jax.core.trajectory.messages import Message
from hs_jax.core.trajectory.tree import Call


class Status(StrEnum):
    """How an episode ended. Whatever the policy can cause is scored, or it could dodge a low reward."""

    COMPLETED = "completed"
    TURN_LIMIT = "turn_limit"
    TOKEN_LIMIT = "token_limit"
    IMAGE_LIMIT = "image_limit"
    TIME_LIMIT = "time_limit"
    MEMORY_LIMIT = "memory_limit"
    DISK_LIMIT = "disk_limit"
    PROCESS_LIMIT = "process_limit"
    SANDBOX_LOST = "sandbox_lost"
    AGENT_CRASHED = "agent_crashed"
    UNFINISHED_THOUGHT = "unfinished_thought"  # The last reply ended within its thought.
    REFUSED = "refused"  # By an endpoint, or its content filter.
    # The rest are not the policy's doing. They have no grade, and stay out of the baseline and the loss.
    PROMPT_TOO_LONG = "prompt_too_long"
    SANDBOX_ERROR = "sandbox_error"
    ENGINE_ERROR = "engine_error"
    JUDGE_ERROR = "judge_error"
    WORKER_ERROR = "worker_error"
    UNREWARDED = "unrewarded"  # `hs-jax serve` stopped before the episode was given a reward.


UNSCORED = frozenset(
    [
        *(Status.PROMPT_TOO_LONG, Status.SANDBOX_ERROR, Status.ENGINE_ERROR),
        *(Status.JUDGE_ERROR, Status.WORKER_ERROR, Status.UNREWARDED),
    ]
)


MAX_SCORE = 1e15  # Its square, which a variance and a critic's loss take, fits in float32.


def is_score(value: float) -> bool:
    return abs(value) <= MAX_SCORE  # False for NaN.


@dataclass(frozen=True)
class Grade:
    reward: float
    scores: dict[str, float] = field(default_factory=dict)
    output: str = ""
    crashed: bool = False
    formula: str = ""  # The rule that made one reward of the checker's output.


@dataclass(frozen=True)
class Screen:
    """A browser's window, and what was then done in it."""

    image: Image
    action: str
    point: tuple[int, int] | None = None  # In pixels, from the left and from the top.


@dataclass(frozen=True, kw_only=True)
class Episode:
    task: str
    harness: str
    step: int
    rollout: int
    seed: int
    status: Status
    grade: Grade | None = None
    error: str = ""
    changed_files: dict[str, str] = field(default_factory=dict)  # Path to added, modified or deleted.
    seconds: float = 0.0  # Without the time spent waiting for the engine.
    messages: tuple[Message, ...] = ()  # Everything that happened, compacted away or not.
    calls: tuple[Call, ...] = ()
    dropped: bool = False  # It has too many dead leaves to be trained. Its reward still counts.
    set_aside: bool = False  # Its group had no signal, and `train.refill` trained another in its place.
    screens: tuple[Screen, ...] = ()  # One for each action in a browser, whatever the model was shown of it.

    @property
    def reward(self) -> float | None:
        return None if self.grade is None else self.grade.reward

    @property
    def group(self) -> tuple[int, str, str]:
        """Episodes are compared with those of the same step and task under the same harness."""
        return self.step, self.task, self.harness
