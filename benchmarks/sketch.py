"""What the bandit's gradient sketch adds to an update, on the bundled model, where it weighs most.

python benchmarks/sketch.py
"""

import statistics
import time

import jax
import numpy as np

import hs_jax
from hs_jax.core.config import settings_of
from hs_jax.core.files.models import NANO
from hs_jax.jobs.training.updates import make_updates
from hs_jax.learning.kernels.choice import PORTABLE
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.model.sharding import make_mesh, rows_per_batch
from hs_jax.learning.update.rows import padding_rows
from hs_jax.learning.update.state import initial_state, zeros_like

ROUNDS, ROW_TOKENS = 200, 1024


def median_seconds(config: str) -> tuple[float, float]:
    """Of one micro-batch's gradient, and of the optimiser's step, which holds the sketch."""
    settings, architecture = settings_of(hs_jax.load_config(config)), read_architecture(NANO)
    mesh = make_mesh(settings.mesh, architecture, jax.devices())
    update = make_updates(settings, architecture, mesh, PORTABLE, architecture.vocabulary, False)["policy"]
    state = initial_state(load_decoder(NANO, mesh), update.state)
    rows = padding_rows(rows_per_batch(mesh), ROW_TOKENS)
    causal = update.place(rows._replace(subtree_end=np.full_like(rows.subtree_end, ROW_TOKENS)))
    laps = []
    for _ in range(ROUNDS):
        grads, start = jax.block_until_ready(zeros_like(state.params.trained_weights())), time.perf_counter()
        grads, _ = jax.block_until_ready(update.accumulate(grads, state.params, causal, np.float32(1)))
        middle = time.perf_counter()
        state, stats = jax.block_until_ready(update.apply(state, grads))
        jax.device_get(stats)
        laps.append((middle - start, time.perf_counter() - middle))
    return statistics.median(lap[0] for lap in laps), statistics.median(lap[1] for lap in laps)


if __name__ == "__main__":
    (gradient, plain), (_, sketched) = median_seconds("quickstart"), median_seconds("quickstart_bandit")
    print(f"One row's gradient takes {1e3 * gradient:.1f} ms.")
    print(f"The optimiser takes {1e3 * plain:.2f} ms, and {1e3 * sketched:.2f} ms with the sketch.")
    print(f"The sketch is {(sketched - plain) / (gradient + plain):.2%} of an update of one row.")
