"""Keeps the experts of every token in the cache, so that a request learns the routes of a prefix that it reuses."""

from collections.abc import Sequence

import numpy as np

from hs_jax.core.trajectory.routes import Routes
from hs_jax.learning.sampler.job import Job, Span
from hs_jax.learning.sampler.pages import PAGE_TOKENS


class RouteLog:
    def __init__(self, pages: int, layers: int, per_token: int) -> None:
        self._routes = np.zeros((pages * PAGE_TOKENS, layers, per_token), np.int16)

    def note(self, spans: Sequence[Span], routes: Routes) -> None:
        """`routes` are those of a step's tokens. One that is computed again keeps the route that it had at first."""
        places = np.concatenate([_places(*span) for span in spans])
        self._routes[places] = routes[: len(places)]
        for job, _, end in spans:
            if (start := max(job.routed, job.request.routes_from)) < end:
                job.routes.append(self._routes[_places(job, start, end)])
                job.routed = end


def _places(job: Job, start: int, end: int) -> np.ndarray:
    page, slot = np.divmod(np.arange(start, end), PAGE_TOKENS)
    return np.asarray(job.pages)[page] * PAGE_TOKENS + slot
