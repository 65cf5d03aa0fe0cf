"""The engine's device side: its own copy of the weights, the KV cache, and a few fixed step shapes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from hs_jax.errors import UserError
from hs_jax.model.architecture import Architecture
from hs_jax.model.decoder import Decoder
from hs_jax.model.sharding import sharding_for
from hs_jax.model.weights import weight_table
from hs_jax.sampler.attention import CACHE_AXES, PAGES_PER_BLOCK, Cache
from hs_jax.sampler.batcher import PREFILL_ROWS, Span
from hs_jax.sampler.pages import PAGE_TOKENS, SCRATCH_PAGE
from hs_jax.sampler.step import Draws, Named, Program, StepInputs, Weights, sample_step
from hs_jax.settings import EngineSettings

_DECODE_TILE, _PREFILL_TILE = 8, 4  # Rows. Where they share nothing, a tile multiplies the arithmetic of attention.


class Runner:
    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        settings: EngineSettings,
        dtype: jnp.dtype,
        valid_ids: int,
        max_tokens: int,
    ) -> None:
        self._architecture, self._mesh, self._settings = architecture, mesh, settings
        self._dtype, self._program = dtype, Program(architecture, mesh, valid_ids)
        self._weights: Weights | None = None
        self._caches: list[Cache] = []
        self._shapes = _step_shapes(settings)
        # In a tile, rounding depends on the neighbours. And it means more, smaller products, which suit only a CPU.
        self._tiled = not settings.deterministic and mesh.devices.flat[0].platform == "cpu"

        sequence_pages = math.ceil(max_tokens / PAGE_TOKENS)
        self._table_width = math.ceil(sequence_pages / PAGES_PER_BLOCK) * PAGES_PER_BLOCK
        self._page_shape = (architecture.kv_heads, PAGE_TOKENS, architecture.head_width)
        page_gb = 2 * architecture.layers * math.prod(self._page_shape) * dtype.itemsize / 2**30
        # Twice what a full batch can hold leaves room for the episodes that are between two turns.
        self.pages = min(int(settings.cache_gb / page_gb), 2 * settings.max_batch * sequence_pages + 1)
        if self.pages <= sequence_pages:
            raise UserError(
                f"engine.cache_gb={settings.cache_gb:g} cannot hold one sequence of {max_tokens} tokens. Raise it "
                f"to {math.ceil((sequence_pages + 1) * page_gb * 100) / 100}, or lower rollout.max_response_tokens."
            )

    def load(self, decoder: Decoder) -> None:
        """Takes a copy of the weights, never an alias: the trainer donates its buffers."""
        self._weights, self._caches = None, []  # Freed first, so that two copies never exist.
        table, named = weight_table(self._architecture), decoder.named_weights()

        def copy(weight: jax.Array, axes: Sequence[str | None]) -> jax.Array:
            sharding = sharding_for(self._mesh, axes, weight.shape)
            return jax.device_put(weight.astype(self._dtype), sharding, may_alias=False)

        def layer(index: int) -> Named:
            parts = {name: copy(named[name][index], w.axes[1:]) for name, w in table.items() if w.stacked}
            return jax.block_until_ready(parts)  # So that the slices of only one layer are alive.

        outer = {name: copy(named[name], w.axes) for name, w in table.items() if not w.stacked}
        self._weights = Weights(list(map(layer, range(self._architecture.layers))), jax.block_until_ready(outer))

    def run(self, spans: Sequence[Span]) -> tuple[list[int], list[float]]:
        """For each span, the token that follows it and its log-probability."""
        shape = next(shape for shape in self._shapes if _holds(shape, spans))
        return self._run(spans, *shape)

    def compile(self) -> None:
        for shape in self._shapes:
            self._run([], *shape)

    def _run(self, spans: Sequence[Span], rows: int, width: int) -> tuple[list[int], list[float]]:
        tile = math.gcd(rows, _DECODE_TILE if width == 1 else _PREFILL_TILE) if self._tiled else 1
        # Taken out first: the step donates them, so after a failed step the next one starts new ones.
        caches, self._caches = self._caches or self._empty_caches(), []
        assert self._weights is not None
        inputs, draws = self._inputs(spans, rows, width)
        caches, tokens, logprobs = sample_step(self._program, self._weights, caches, inputs, draws, tile)
        results = np.asarray(tokens).tolist()[: len(spans)], np.asarray(logprobs).tolist()[: len(spans)]
        if not all(map(math.isfinite, results[1])):
            raise FloatingPointError("The model's logits are not finite.")
        self._caches = caches
        return results

    def _empty_caches(self) -> list[Cache]:
        shape = (self.pages, *self._page_shape)
        sharding = sharding_for(self._mesh, CACHE_AXES, shape)
        zeros = functools.partial(jnp.zeros, shape, self._dtype, device=sharding)
        return [Cache(zeros(), zeros()) for _ in range(self._architecture.layers)]

    def _inputs(self, spans: Sequence[Span], rows: int, width: int) -> tuple[StepInputs, Draws]:
        arrays: dict[str, Any] = {
            "tokens": np.zeros((rows, width), np.int32),
            "start": np.zeros(rows, np.int32),
            "length": np.zeros(rows, np.int32),
            "page_table": np.full((rows, self._table_width), SCRATCH_PAGE, np.int32),
            "temperature": np.ones(rows, np.float32),
            "seed": np.zeros((rows, 2), np.uint32),
        }
        for row, (job, start, end) in enumerate(spans):
            arrays["tokens"][row, : end - start] = job.tokens[start:end]
            arrays["start"][row], arrays["length"][row] = start, end - start
            arrays["page_table"][row, : len(job.pages)] = job.pages
            arrays["temperature"][row] = job.request.temperature
            arrays["seed"][row] = divmod(job.request.seed % 2**64, 2**32)
        draws = Draws(arrays.pop("temperature"), arrays.pop("seed"))
        return StepInputs(**arrays), draws


def _step_shapes(settings: EngineSettings) -> list[tuple[int, int]]:
    """The rows and the tokens in each, for every program that is ever compiled. The cheapest come first."""
    most = settings.max_batch
    if settings.deterministic:
        return [(most, 1)]
    decode = [(min(2**power, most), 1) for power in range((most - 1).bit_length() + 1)]
    # Episodes come back one by one, so most steps that read hold a single tool result.
    return [*decode, *((PREFILL_ROWS // part, PAGE_TOKENS) for part in (8, 4, 2, 1))]


def _holds(shape: tuple[int, int], spans: Sequence[Span]) -> bool:
    return len(spans) <= shape[0] and all(span.end - span.start <= shape[1] for span in spans)
