"""Makes a chat acceptable to a strict template, such as Qwen3.5's. It is used only where the template refuses."""

from collections.abc import Sequence
from dataclasses import replace

from hs_jax.core.trajectory.messages import Message


def mend(messages: Sequence[Message]) -> list[Message]:
    """A late system message becomes the user's, a chat without a user gets an empty one, and arguments are objects."""
    mended = [
        replace(
            message,
            role="user" if at and message.role == "system" else message.role,
            tool_calls=tuple(replace(call, arguments=call.named_arguments) for call in message.tool_calls),
        )
        for at, message in enumerate(messages)
    ]
    if mended and all(message.role != "user" for message in mended):
        mended.insert(int(mended[0].role == "system"), Message("user", ""))
    return mended
