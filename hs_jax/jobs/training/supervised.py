"""SFT's stream: shuffle, tokenise, pack."""

import functools
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from hs_jax.acting.chat.tokenise import Deviation
from hs_jax.core.errors import UserError
from hs_jax.core.protocols import Feedback
from hs_jax.jobs.training.examples import Examples
from hs_jax.jobs.training.learner import Learner
from hs_jax.jobs.training.prepare import Plan
from hs_jax.jobs.training.stream import StepData, Stopwatch
from hs_jax.learning.schedule.pipeline import task_batches
from hs_jax.learning.update.batch import role_weights, token_mean_batch
from hs_jax.learning.update.paths import Path, cut_path, episode_paths

_REMEMBERED_EXAMPLES = 4096


class SftStream:
    """An example is tokenised when it is first needed, so a large data set starts at once."""

    state = None

    def __init__(self, plan: Plan, examples: Examples, learner: Learner) -> None:
        self._plan, self._examples, self._learner = plan, examples, learner
        self._order = task_batches(range(len(examples.items)), plan.settings.sft.batch_size, plan.settings.seed)
        self._paths_of = functools.lru_cache(_REMEMBERED_EXAMPLES)(self._tokenise)
        self._altered: set[int] = set()
        self._first_with: dict[Deviation, int] = {}
        self._said: set[str] = set()

    def batches(self, first_step: int, last_step: int) -> Generator[StepData]:
        for step in range(first_step, last_step + 1):
            watch = Stopwatch()
            chosen, whole, paths = self._first_usable_batch(step - 1)
            batch = token_mean_batch(
                paths, self._learner.buckets, self._learner.rows_per_batch, form=self._learner.row_form
            )
            watch.lap("pack")
            cut = sum(len(path.targets.token) for path in whole) - sum(len(path.targets.token) for path in paths)
            epoch = step * self._plan.settings.sft.batch_size / len(self._examples.items)
            altered = sum(example in self._altered for example in chosen)
            metrics = {"reward_mean": None, "epoch": epoch, "tokens_cut": cut, "examples_altered": altered}
            yield StepData(step, [batch], metrics, watch)

    def observe(self, feedback: Feedback) -> Mapping[str, Any]:
        return {}

    def warnings(self, data: StepData, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        """Each once."""
        sources, hint = self._examples.sources, "See examples_altered in the metrics."
        warnings = {kind.name: f"{kind}, as in {sources[at]}. {hint}" for kind, at in self._first_with.items()}
        if data.metrics["tokens_cut"]:
            longest = self._plan.longest_sequence
            warnings["cut"] = f"Examples are cut after {longest} tokens; see tokens_cut in the metrics. {_LIMITS}"
        new = [warning for kind, warning in warnings.items() if kind not in self._said]
        self._said.update(warnings)
        return new

    def _first_usable_batch(self, index: int) -> tuple[Sequence[int], list[Path], list[Path]]:
        """Its examples, and its paths whole and cut to length. A batch with nothing to train gives way to the next."""
        longest = self._plan.longest_sequence
        two_epochs = 2 * len(self._examples.items) // self._plan.settings.sft.batch_size + 1
        for later in range(index, index + two_epochs):
            whole = [path for example in self._order[later] for path in self._paths_of(example)]
            if paths := [path for path in (cut_path(path, longest) for path in whole) if len(path.targets.token)]:
                return self._order[later], whole, paths
        raise UserError(f"sft.data: no reply begins within the first {longest} tokens. {_LIMITS}")

    def _tokenise(self, index: int) -> list[Path]:
        calls, deviations = self._examples.tokenised(index, self._plan.template)
        for deviation in deviations:
            self._first_with.setdefault(deviation, index)
            self._altered.add(index)
        return episode_paths(calls, index, 0.0, role_weights(self._plan.settings.loss))


_LIMITS = "The limit is rollout.max_prompt_tokens + rollout.max_response_tokens, or the model's context."
