"""An episode's limits on tokens and images. Each segment may outgrow the first prompt by the response limit."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field

from hs_jax.core.errors import ContextOverflowError, PromptTooLongError
from hs_jax.core.protocols import ImageLimitError
from hs_jax.core.settings import RolloutSettings
from hs_jax.core.trajectory.images import Image


def longest_sequence(settings: RolloutSettings, context_tokens: int) -> int:
    """No prompt with its reply is ever longer than this."""
    return min(settings.max_prompt_tokens + settings.max_response_tokens, context_tokens)


@dataclass
class TokenBudget:
    settings: RolloutSettings
    context_tokens: int
    first_prompt: int | None = None
    images: set[str] = field(default_factory=set)

    @property
    def window(self) -> int:
        return longest_sequence(self.settings, self.context_tokens)

    def use_as_one_window(self) -> None:
        """For an agent that is told its context's size and divides it up itself."""
        size = self.context_tokens = self.window
        self.settings = dataclasses.replace(self.settings, max_prompt_tokens=size, max_response_tokens=size)

    def admit(self, images: Iterable[Image]) -> None:
        """By their sizes alone, so before any is prepared. An image that is shown again counts once."""
        names, most = set(self.images), self.settings.max_image_pixels
        for image in images:
            if image.width * image.height > most:
                size = f"{image.width} x {image.height}"
                raise ImageLimitError(f"An image has {size} pixels, and rollout.max_image_pixels is {most}.")
            names.add(image.name)
        if len(names) > (most := self.settings.max_images):
            raise ImageLimitError(f"The episode has {len(names)} images, and rollout.max_images is {most}.")
        self.images = names

    def fullness(self, prompt_length: int) -> float:
        return prompt_length / self._segment_limit(prompt_length)

    def room_for_reply(self, prompt_length: int) -> int:
        room = self._segment_limit(prompt_length) - prompt_length
        if self.first_prompt is None:
            if room <= 0 or prompt_length > self.settings.max_prompt_tokens:
                limit = f"rollout.max_prompt_tokens is {self.settings.max_prompt_tokens}"
                limit = f"the context holds {self.context_tokens}" if room <= 0 else limit
                raise PromptTooLongError(f"The first prompt has {prompt_length} tokens, and {limit}.", prompt_length)
            self.first_prompt = prompt_length
        if room <= 0:
            raise ContextOverflowError(f"A prompt of {prompt_length} tokens leaves no room for a reply.", prompt_length)
        return min(room, self.settings.max_new_tokens)

    def _segment_limit(self, prompt_length: int) -> int:
        return min((self.first_prompt or prompt_length) + self.settings.max_response_tokens, self.context_tokens)
