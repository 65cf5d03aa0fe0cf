"""ATIF trajectories, listed and shown as a workdir's episodes are. An id is a place among them, from 1."""

from hs_jax.core.errors import UserError
from hs_jax.core.terminal import say
from hs_jax.core.trajectory.atif.load import Loaded, load_atif
from hs_jax.jobs.viewing.export import export_atif
from hs_jax.jobs.viewing.filters import Filters
from hs_jax.jobs.viewing.screen import Table, as_messages
from hs_jax.jobs.viewing.stored import COLUMNS, print_with_facts, row_of


def view_imported(source: str, filters: Filters, show: str | None, atif: str | None) -> None:
    items = load_atif(source).items
    steps = filters.steps_among(sorted({item.episode.step for item in items}))
    numbered = ((str(number), item) for number, item in enumerate(items, start=1))
    kept = {name: item for name, item in numbered if item.episode.step in steps and filters.keep(item.episode)}
    if atif is not None:
        export_atif(((name, item.episode, item.model) for name, item in kept.items()), atif)
    elif show is None:
        Table(*COLUMNS).print([row_of(name, item.episode) for name, item in kept.items()])
        say(f"{len(kept):,} episode(s)." + " --show=ID prints one." * bool(kept))
    elif (name := show or next(iter(kept), "")) in kept:
        _show(name, kept[name])
    else:
        raise UserError(f"No episode {f'{show} ' * bool(show)}matches. `hs-jax episodes {source}` lists all.")


def _show(name: str, item: Loaded) -> None:
    episode, more = item.episode, {"from": item.where, "model": item.model, "shown": "as messages"}
    print_with_facts(name, episode, more, as_messages(episode.calls, episode.messages))
