"""A perturbed harness is a code and the names of its perturbations, written like `S0T1O2C0W1+renamed+timeouts`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from hs_jax.core.errors import UserError, did_you_mean


class Perturbation(NamedTuple):
    kind: str
    effect: str


PERTURBATIONS = {
    "renamed": Perturbation("interface", "Every tool has a new name, and the tools are in a new order."),
    "schemas": Perturbation("interface", "Parameters have new names, and lie inside one enclosing object."),
    "shell-only": Perturbation("interface", "The file tool and the code interpreter are gone."),
    "timeouts": Perturbation("failure", "Some calls time out, whether or not they took effect."),
    "permissions": Perturbation("failure", "The first tool that is called is refused."),
    "partial": Perturbation("failure", "Some results break off, and say where the whole is."),
    "vague": Perturbation("failure", "A call that fails says only that it failed."),
    "stale": Perturbation("environment", "Some calls meet an old version of a file, and are then told so."),
    "moved": Perturbation("environment", "The workspace moves at the first call, and only its new place is graded."),
}
TRANSFER = "transfer"  # Stands for a harness as it is, and with each perturbation in turn.


def split_name(name: str) -> tuple[str, tuple[str, ...]]:
    """A harness and the words that follow it. A `+` inside a file's path is left alone."""
    suffix = re.search(r"\+[\w\s+-]*$", name)
    if not suffix:
        return name, ()
    return name[: suffix.start()].rstrip(), tuple(word.strip() for word in suffix[0].split("+")[1:])


def perturbed(code: str, perturbations: Iterable[str]) -> str:
    """Always in one order, so that a harness has one name."""
    return "+".join([code, *sorted(set(perturbations), key=list(PERTURBATIONS).index)])


def variants_of(code: str, words: Iterable[str]) -> list[str]:
    """The harnesses that `code+word+...` stands for."""
    chosen = {word.lower().replace("_", "-") for word in words}
    known = [*PERTURBATIONS, TRANSFER]
    if unknown := chosen.difference(known):
        word = min(unknown)
        raise UserError(f"Unknown perturbation +{word}.{did_you_mean(word, known)} Choose from {', '.join(known)}.")
    always = chosen - {TRANSFER}
    return [perturbed(code, always), *(perturbed(code, {*always, one}) for one in PERTURBATIONS if TRANSFER in chosen)]
