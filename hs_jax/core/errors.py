"""The errors that cross module boundaries."""

import difflib
import errno
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import pydantic

T = TypeVar("T")
REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EFBIG)  # Of a file, by the system. A user can fix these.


class UserError(Exception):
    """A mistake that the user can fix. The message names the file, key or flag, and the fix."""


class SandboxError(Exception):
    """A sandbox did not start. Nothing that a policy does raises this."""


class AgentCrashError(Exception):
    """An agent's program failed. That is scored only if the policy had acted by then."""


class EngineError(Exception):
    """The engine could not answer a request."""


class JudgeError(Exception):
    """The judge gave no valid verdict. The episode has no score, which is not a score of 0."""


class JudgeRefusalError(JudgeError):
    """The judge would not look at the work. A policy can cause that, so a grader gives 0."""


class TooManyTokensError(Exception):
    def __init__(self, message: str, tokens: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens  # 0 if the request's length is not known.


class ContextOverflowError(TooManyTokensError):
    """A request leaves no room for a reply."""


class PromptTooLongError(TooManyTokensError):
    """An episode's first request is over the prompt limit, so the policy never acted."""


class ToolError(Exception):
    """A tool could not do what was asked. The message is shown to the model."""


def describe_problems(error: "pydantic.ValidationError") -> str:
    """The first few things that are wrong with a record, each after the field that holds it."""
    return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}".removeprefix(": ") for e in error.errors()[:3])


def validated(validate: Callable[[Any], T], value: Any, complaint: str) -> T:
    """What one of pydantic's functions makes of `value`, or else a `UserError` that starts with `complaint`."""
    from pydantic import ValidationError  # Not at the top, so that the command starts at once.

    try:
        return validate(value)
    except ValidationError as error:
        raise UserError(f"{complaint} {describe_problems(error)}.") from error


def first_few(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:3])) + f" and {len(names) - 3} more" * (len(names) > 3)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing if none is close."""
    closest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {closest[0]}?" if closest else ""
