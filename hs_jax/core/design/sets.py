"""Named sets of harnesses. `train18` and `heldout18` are those of Bai et al., arXiv 2610.29458."""

import itertools
import re
from collections.abc import Sequence

from hs_jax.core.design.perturbations import PERTURBATIONS, TRANSFER, split_name, variants_of
from hs_jax.core.design.space import BROWSER, PAPER, Space, code_of, is_for_browsers, levels_of
from hs_jax.core.errors import UserError, did_you_mean
from hs_jax.core.files.text import shipped_folder
from hs_jax.core.seeds import derive_seed
from hs_jax.core.settings import split_list


def _codes(digits: str, space: Space = PAPER) -> tuple[str, ...]:
    return tuple(code_of(dict(zip(space, map(int, row), strict=True))) for row in digits.split())


SETS = {
    "train18": _codes(
        "00000 01111 02222 10011 11122 12200 20102 21210 22021 00221 01002 02110 10120 11201 12012 20212 21020 22101"
    ),
    "heldout18": _codes(
        "02112 21120 01022 22001 01201 10021 00012 00101 02220 10110 10222 11000 12102 12211 20200 21112 21221 22010"
    ),
    "base": _codes("00000"),
    "cover3": _codes("00000 11111 22222"),
    "all243": _codes(" ".join(map("".join, itertools.product("012", repeat=len(PAPER))))),
    # For a browser, as `generate` gives them with seed 0. The last two need no vision.
    "gui9": _codes("0000 0122 0211 1021 1110 1202 2012 2101 2220", BROWSER),
    "gui9-heldout": _codes("0012 0120 0201 1000 1111 1222 2021 2102 2210", BROWSER),
    "text9": _codes("1000 1012 1021 1101 1110 1122 1202 1211 1220", BROWSER),
    "text9-heldout": _codes("1002 1011 1020 1100 1112 1121 1201 1210 1222", BROWSER),
}


def random18(draw: int) -> tuple[str, ...]:
    """Any 18 that are not held out, with no care for balance."""
    allowed = [code for code in SETS["all243"] if code not in SETS["heldout18"]]
    return tuple(sorted(sorted(allowed, key=lambda code: derive_seed("random18", draw, code))[:18]))


def shipped_agents() -> list[str]:
    return sorted(path.stem for path in shipped_folder("sandboxes").glob("*.toml"))


def is_agent(name: str) -> bool:
    """Whether this harness is a program with a definition, ours or a user's."""
    return name.lower().endswith(".toml") or name in shipped_agents()


def parse_set(text: str) -> tuple[str, ...]:
    """The harnesses in a comma-separated list of set names, codes, agents and plugin references, each once.

    Whether the space has a code's levels is for `check_codes` to say.
    """
    names = [name for item in split_list(text) for name in _with_perturbations(item)]
    if not names:
        raise UserError(f"No harness is named. Choose from {', '.join(SETS)}, or a code like S0T1O2C0W1.")
    return tuple(dict.fromkeys(names))


def differing_only_in_perturbations(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """Those of `names` that are not among `others`, although their components are."""
    codes = {split_name(other)[0] for other in others}
    return [name for name in names if name not in others and split_name(name)[0] in codes]


def _with_perturbations(item: str) -> Sequence[str]:
    harness, words = split_name(item)
    if not harness or harness in (*PERTURBATIONS, TRANSFER):
        raise UserError(f"{item} needs a harness to perturb, as in base+{item.lstrip('+')}.")
    names = _expand(harness)
    if words and (is_for_browsers(names[0]) or not levels_of(names[0])):
        raise UserError(
            f"{item}: {harness} runs its own tools, so it cannot be perturbed. Perturbations apply to white-box "
            f"harnesses, as in base+{words[0]} or heldout18+{words[0]}."
        )
    return [variant for name in names for variant in variants_of(name, words)]


def _expand(item: str) -> tuple[str, ...]:
    if item in SETS:
        return SETS[item]
    if match := re.fullmatch(r"random18(?:@([0-9]{1,18}))?", item):
        return random18(int(match[1] or 0))
    if levels := levels_of(item.upper()) or levels_of(item.lower()):
        return (code_of(levels),)
    if ":" in item or is_agent(item):
        return (item,)
    names = [*SETS, "random18", *shipped_agents()]
    raise UserError(
        f"Unknown harness {item}.{did_you_mean(item, names)} Choose from {', '.join(names)}, "
        "a code like S0T1O2C0W1 or v1n2a2k2, FILE.toml or FILE.py:NAME."
    )
