"""A request as the engine works on it."""

from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hs_jax.core.protocols import Sample, SampleRequest
from hs_jax.core.trajectory.routes import Routes


class Patches(NamedTuple):
    """Of one image in a prompt."""

    places: Int[np.ndarray, "patches"]
    embeddings: Float[np.ndarray, "patches width"]


@dataclass(eq=False)
class Job:
    request: SampleRequest
    result: Future[Sample]
    tokens: list[int]  # The prompt's keys, then what has been sampled.
    patches: Sequence[Patches] = ()
    logprobs: list[float] = field(default_factory=list)
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # NumPy is slow to read a list.
    page_names: list[bytes] = field(default_factory=list)
    computed: int = 0  # Tokens whose keys and values are in `pages`, or will be after the planned step.
    routes: list[Routes] = field(default_factory=list)  # Joined, they reach from `request.routes_from` to `routed`.
    routed: int = 0
    # With recurrent layers, a step reads the job's state from one slot and writes it to another, or the same.
    source: int = 0
    slot: int = 0
    stops: dict[int, bytes] = field(default_factory=dict)  # After so many tokens, a snapshot of this name is due.

    def afresh(self) -> "Job":
        return Job(self.request, self.result, self.tokens[: len(self.request.prompt)], self.patches)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def runnable(self) -> int:
        """The tokens that one step may take."""
        return min(self.stops, default=len(self.tokens)) - self.computed

    @property
    def finished(self) -> bool:
        return self.tokens[-1] in self.request.stop_ids or len(self.logprobs) == self.request.max_new_tokens


class Span(NamedTuple):
    """The tokens of one request in a step."""

    job: Job
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def draws(self) -> bool:
        return self.end == len(self.job.tokens)
