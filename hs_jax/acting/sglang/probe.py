"""A check for gross faults: a server and the trainer score one fixed sequence, and must roughly agree.

Both use temperature 1 and the whole head, since that is how SGLang scores a prompt.
"""

import statistics
from collections.abc import Callable, Sequence

Scorer = Callable[[Sequence[int]], Sequence[float]]  # The log-probability of each token after the first.

PROBE_TEXT = (
    "The folder holds three files. Read the first, count the lines that name a city, and write the total to "
    "answer.txt. If a command fails, read its message before you try again. When you are done, say what you found "
    "and how you checked it, in no more than two sentences."
)
TOKENS = 64
FIRST_TOLERANCE = 0.25  # In nats a token. Meant to lie well above bfloat16's rounding.
_LEAST_TOLERANCE = 0.01
_MARGIN = 8


class Probe:
    """The first gap that passes is taken for rounding, and sets the tolerance for all later ones."""

    def __init__(self, tokens: Sequence[int], score: Scorer | None) -> None:
        self.tokens = tuple(tokens[:TOKENS])
        self.has_trainer = score is not None
        self._score = score
        self._tolerance: float | None = None

    def trainer_logprobs(self) -> Sequence[float] | None:
        return self._score(self.tokens) if self._score else None

    def fault(self, found: Sequence[float], expected: Sequence[float]) -> str:
        gap = statistics.fmean(abs(a - b) for a, b in zip(found, expected, strict=True))
        tolerance = self._tolerance or FIRST_TOLERANCE
        if not gap <= tolerance:
            return f"its log-probabilities are {gap:.3g} a token from the trainer's, and {tolerance:.3g} is allowed"
        self._tolerance = self._tolerance or max(_MARGIN * gap, _LEAST_TOLERANCE)
        return ""
