"""A meaningless reward that varies within a group, for checking a set-up with a model that scores 0."""

from collections.abc import Sequence

from hs_jax.core.protocols import Sandbox, Task
from hs_jax.core.seeds import derive_seed
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message


async def reply_hash(task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
    """A number in [0, 1) that depends only on what the model wrote."""
    replies = [repr(message) for message in transcript if message.role == "assistant"]
    return Grade(derive_seed(*replies) % 1000 / 1000, formula="reply_hash")
