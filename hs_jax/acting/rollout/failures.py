"""What to say of episodes that failed through no fault of the policy, and how a run ends because of them."""

from collections import Counter
from collections.abc import Sequence

from hs_jax.acting.sandbox.images import IMAGE_FAILED
from hs_jax.core.errors import EngineError, UserError
from hs_jax.core.trajectory.episode import Episode, Status
from hs_jax.core.trajectory.messages import NOT_TEXT

WENT_ON = "The episode was scored despite an exception in your code. "  # In its `error`.
RAN_AGAIN = "The episode ran again "
UNSEEN = (
    f"The model was shown {NOT_TEXT} in place of an image or another file. To be seen, an image needs a model with a "
    "vision tower, and must be sent whole by the user or a tool, as PNG, JPEG, GIF or WebP."
)


def has_unseen_images(episode: Episode) -> bool:
    return any(
        any(NOT_TEXT in message.content for message in call.messages)
        or (call.tokens is not None and len(call.tokens.images) < sum(len(m.images) for m in call.messages))
        for call in episode.calls
    )


def lacks_its_image(episode: Episode) -> bool:
    """That belongs to its task, and is remembered for a while."""
    return episode.error.startswith(IMAGE_FAILED)


def describe_failure(episode: Episode) -> str:
    return f"{episode.task} under {episode.harness}, with {episode.status}: {episode.error.strip()}"


def describe_failures(failed: Sequence[Episode]) -> str:
    """The count of each status, and the first error of the commonest."""
    counts = Counter(episode.status for episode in failed).most_common()
    example = next(episode for episode in failed if episode.status is counts[0][0])
    return f"{', '.join(f'{count} {status}' for status, count in counts)}. For example, {describe_failure(example)}"


def stop_because_of(failed: Sequence[Episode], summary: str) -> Exception:
    """A launcher starts a run again after an `EngineError`, which may pass, but not after a `UserError`."""
    is_the_engine = 2 * sum(episode.status is Status.ENGINE_ERROR for episode in failed) > len(failed)
    advice = "Fix that and run again to resume. A changed setting may need a new workdir."
    return (EngineError if is_the_engine else UserError)(f"{summary}: {describe_failures(failed)}\n{advice}")
