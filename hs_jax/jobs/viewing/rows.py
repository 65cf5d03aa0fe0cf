"""SFT's rows, through the code that reads, tokenises and cuts them in a run."""

from typing import NamedTuple

from hs_jax.acting.chat.budget import longest_sequence
from hs_jax.core.errors import UserError
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import say
from hs_jax.core.trajectory.tree import Call, tokens_of
from hs_jax.jobs.setup.models import Model
from hs_jax.jobs.training.examples import read_examples
from hs_jax.jobs.viewing.marks import mark_calls
from hs_jax.jobs.viewing.screen import Mark, Table, as_tokens, print_episode
from hs_jax.learning.update.batch import role_weights
from hs_jax.learning.update.paths import cut_path, episode_paths

_AT_ONCE = 50


class _Row(NamedTuple):
    calls: tuple[Call, ...]
    marks: list[Mark]
    notes: list[str]

    @property
    def trained(self) -> int:
        return sum(mark.trained for mark in self.marks)

    @property
    def tokens(self) -> int:
        return sum(len(tokens.context) + len(tokens.sampled) for tokens in map(tokens_of, self.calls))


class SftRows:
    """A row's id is its place among those that are kept, from 1."""

    def __init__(self, settings: Settings, model: Model) -> None:
        self._settings, self._template = settings, model.template(settings.model)
        self.examples = read_examples(settings.sft)

    def list_all(self) -> None:
        table, sources = Table("id", "from", "replies", "tokens", "trained", "notes"), self.examples.sources
        for start in range(0, len(sources), _AT_ONCE):
            rows = {index: self._row(index) for index in range(start, min(start + _AT_ONCE, len(sources)))}
            cells = [(i + 1, sources[i], len(r.calls), r.tokens, r.trained, " ".join(r.notes)) for i, r in rows.items()]
            table.print([[str(cell) for cell in row] for row in cells])
        left_out = self.examples.left_out
        more = f" {left_out:,} more are left out, for their reward (see sft.min_reward) or their calls." * bool(
            left_out
        )
        say(f"{table.count:,} row(s).{more} --show=ID prints one.")

    def show(self, wanted: str) -> None:
        """The first, if `wanted` is empty."""
        count = len(self.examples.items)
        if not ((wanted := wanted or "1").isdecimal() and 1 <= int(wanted) <= count):
            raise UserError(f"--show={wanted}: the ids of these rows run from 1 to {count}.")
        row = self._row(index := int(wanted) - 1)
        facts = {"row": wanted, "from": self.examples.sources[index], "trained": f"{row.trained} tokens."}
        print_episode(facts | {"notes": "\n".join(row.notes)}, as_tokens(row.calls, row.marks, self._template.decode))

    def _row(self, index: int) -> _Row:
        calls, deviations = self.examples.tokenised(index, self._template)
        loss, longest = self._settings.loss, longest_sequence(self._settings.rollout, self._template.context_tokens)
        paths = episode_paths(calls, index, 0.0, role_weights(loss))
        cut = [f"It is cut after {longest} tokens."] * any(len(path.tokens) > longest for path in paths)
        marks = mark_calls(calls, (cut_path(path, longest) for path in paths), loss)
        return _Row(calls, marks, [*cut, *(f"{deviation}." for deviation in deviations)])
