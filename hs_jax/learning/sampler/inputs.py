"""Lays a step's spans out as arrays of a fixed shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hs_jax.learning.sampler.job import Span
from hs_jax.learning.sampler.pages import BLANK_PAGE
from hs_jax.learning.sampler.recurrence import StatePlan
from hs_jax.learning.sampler.shapes import RUN_TOKENS, Shape
from hs_jax.learning.sampler.step import Draws, StepInputs
from hs_jax.learning.vision import places
from hs_jax.learning.vision.places import PATCH


def step_inputs(spans: Sequence[Span], shape: Shape, batch: int, table_width: int) -> StepInputs:
    table: Any = np.full((batch, table_width), BLANK_PAGE, np.int32)
    tokens, positions, sequence, singles, runs, last = (list[int]() for _ in range(6))
    for row, span in enumerate(spans):
        members = range(len(tokens), len(tokens) + span.length)
        if shape.runs and span.length > 1:
            runs += [*members, *[shape.tokens] * (-span.length % RUN_TOKENS)]
        else:
            singles += members
        if span.draws:
            last.append(members[-1])
        tokens += span.job.tokens[span.start : span.end]
        positions += range(span.start, span.end)
        sequence += [row] * span.length
        table[row, : len(span.job.pages)] = span.job.pages
    kinds = [(singles, shape.singles, 1), (runs, shape.runs, RUN_TOKENS)]
    return StepInputs(
        _padded([max(token, PATCH) for token in tokens], shape.tokens, 0),
        _padded(positions, shape.tokens, -1),
        _padded(sequence, shape.tokens, 0),
        table,
        [_padded(members, rows * width, shape.tokens).reshape(rows, width) for members, rows, width in kinds if rows],
        _padded(last, batch, 0),
    )


def with_images(spans: Sequence[Span], inputs: StepInputs) -> StepInputs:
    """A step that reads no image has no patches, and one that follows none has no further positions."""
    if not any(span.job.patches for span in spans):
        return inputs
    rotary: Any = np.zeros((len(inputs.tokens), 3), np.int32)
    patches: Any = None
    first = 0
    for job, start, end in spans:
        rotary[first : first + end - start] = places.positions(job.request.images, start, end)
        for own, embeddings in (image for image in job.patches if image.places[-1] >= start):
            if (read := (start <= own) & (own < end)).any():
                patches = np.zeros((len(rotary), embeddings.shape[1]), embeddings.dtype) if patches is None else patches
                patches[own[read] - start + first] = embeddings[read]
        first += end - start
    return inputs._replace(rotary=rotary, patches=patches)


def state_plan(spans: Sequence[Span], inputs: StepInputs, slots: int, taps: int) -> StatePlan:
    batch, tokens, past = len(inputs.last), len(inputs.tokens), taps - 1
    source, target = [span.job.source for span in spans], [span.job.slot for span in spans]
    # These two have an entry more than there are tokens, for the rows of padding.
    read, write = np.full(tokens + 1, BLANK_PAGE, np.int32), np.full(tokens + 1, slots, np.int32)
    window, tail, first = np.zeros((tokens, taps), np.int32), np.zeros((batch, past), np.int32), 0
    for row, span in enumerate(spans):
        own = np.arange(first, first := first + span.length)
        read[own], write[own] = target[row], target[row]
        read[own[0]] = source[row]
        line = np.concatenate([row * past + np.arange(past), batch * past + own])
        window[own], tail[row] = line[np.arange(span.length)[:, None] + np.arange(taps)], line[span.length :]
    starts = [np.asarray(members)[:, 0] for members in inputs.members]
    arrays: Any = [read[rows] for rows in starts], [write[rows] for rows in starts], window, tail
    return StatePlan._make([*arrays, _padded(source, batch, BLANK_PAGE), _padded(target, batch, slots)])


def step_draws(spans: Sequence[Span], size: int) -> Draws:
    drawing = [span for span in spans if span.draws]
    seeds = [half for span in drawing for half in divmod(span.job.request.seed % 2**64, 2**32)]
    return Draws(
        _padded([span.end for span in drawing], size, 0),
        _padded([span.job.request.temperature for span in drawing], size, 1, np.float32),
        _padded(seeds, 2 * size, 0, np.uint32).reshape(size, 2),
    )


def _padded(values: Sequence[float], length: int, filler: int, dtype: type = np.int32) -> Any:
    array: np.ndarray = np.full(length, filler, dtype)
    array[: len(values)] = values
    return array
