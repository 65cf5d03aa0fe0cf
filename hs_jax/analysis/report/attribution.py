"""Which levels of which components move the score, for any number of components with any numbers of levels.

    score[task, harness] = baseline[task] + the effects of the harness's levels + noise

is fitted by least squares on the cells that have a score, with level 0 as each component's reference. Errors are
clustered by task, and the intervals hold jointly.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from hs_jax.analysis.statistics import MIN_TASKS, ROUNDING, Cells, Estimate, around, joint_margins

Design = Int[np.ndarray, "harnesses components"]
Term = tuple[tuple[int, int], ...]  # Pairs of a component and its level: one for an effect, two for an interaction.
Effects = dict[Term, Estimate | None]  # None where the scored harnesses cannot tell a term from the others.


def main_effects(cells: Cells, design: Design) -> Effects:
    terms = _single_terms(design)
    return _fit(cells, design, terms, wanted=terms)


def interactions(cells: Cells, design: Design) -> Effects:
    """All pairs are fitted together. Fitted alone, a pair would also collect whatever the others do."""
    singles = _single_terms(design)
    pairs = [a + b for a, b in itertools.combinations(singles, 2) if a[0][0] != b[0][0]]
    return _fit(cells, design, singles + pairs, wanted=pairs)


def _single_terms(design: Design) -> list[Term]:
    """Those of a component that never varies are left out."""
    levels = [sorted(set(column)) for column in design.T.tolist()]
    return [((component, level),) for component, seen in enumerate(levels) for level in seen if level and seen[1:]]


def _fit(cells: Cells, design: Design, terms: Sequence[Term], wanted: Sequence[Term]) -> Effects:
    cells = cells[np.sum(~np.isnan(cells), axis=1) > 1]  # One score tells nothing but its task's baseline.
    effects: Effects = dict.fromkeys(wanted)
    if not (wanted and len(cells)):
        return effects
    columns = np.array([np.all([design[:, c] == level for c, level in term], axis=0) for term in terms], float).T
    values, influence, support = _least_squares(cells, columns)
    kept = [index for index, term in enumerate(terms) if term in effects and support[index]]
    sure = [index for index in kept if support[index] >= MIN_TASKS]
    margins = dict(zip(sure, joint_margins(influence[:, sure]).tolist(), strict=True)) if sure else {}
    for index in kept:
        effects[terms[index]] = around(float(values[index]), margins.get(index, np.nan), int(support[index]))
    return effects


def _least_squares(
    cells: Cells, columns: Float[np.ndarray, "harnesses terms"]
) -> tuple[Float[np.ndarray, "terms"], Float[np.ndarray, "tasks terms"], Int[np.ndarray, "terms"]]:
    """The coefficients, each task's share of their error, and on how many tasks each rests (0 if not identified).

    Subtracting each task's means removes its baseline, so that a hard task that is missing under some harness does
    not flatter that harness's levels.
    """
    known = ~np.isnan(cells)
    counts, with_term = known.sum(axis=1, keepdims=True), known @ columns
    centres = with_term / counts
    scores = np.nan_to_num(cells - np.nanmean(cells, axis=1, keepdims=True))
    gram = (columns.T * known.sum(axis=0)) @ columns - with_term.T @ centres
    eigenvalues, vectors = np.linalg.eigh(gram)
    spanned = eigenvalues > ROUNDING * max(eigenvalues[-1], 1)
    basis = vectors[:, spanned]
    inverse = basis / eigenvalues[spanned] @ basis.T
    values = inverse @ columns.T @ scores.sum(axis=0)
    residuals = known * (scores - columns @ values + (centres @ values)[:, None])
    identified = np.sum(basis**2, axis=1) > 1 - 1e-6  # Its unit vector lies in the span of the rows.
    varies = (with_term > 0) & (with_term < counts)
    return values, residuals @ columns @ inverse, identified * varies.sum(axis=0)
