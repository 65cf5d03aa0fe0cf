"""Stops a float32 run whose server samples from something other than the trainer's model.

The probe scores a prompt, so it cannot see a fault in decoding. The samples of each step do.
"""

from collections.abc import Mapping
from typing import Any

from hs_jax.acting.sglang.fleet import Fleet
from hs_jax.core.errors import EngineError
from hs_jax.learning.update.measures import FARTHEST

LARGEST_GAP = 0.2  # Rounding gives under 1e-3 on a CPU.


def check_agreement(row: Mapping[str, Any], fleet: Fleet, exact: bool) -> None:
    """Unless `exact`, one token in a hundred is excused."""
    key = "logprob_gap_max" if exact else "logprob_gap_p99"
    if row.get("staleness_max") or (row[key] or 0) <= LARGEST_GAP:
        return
    if servers := fleet.float32_servers_that_gave(row[FARTHEST]):
        raise EngineError(
            f"Step {row['step']}: {' or '.join(servers)} sampled with log-probabilities that are not the trainer's. "
            f"{key} is {row[key]:.2g}, which float32 cannot explain, so the step is not kept. Check the server's "
            "--dtype and version, and start SGLang-JAX with this release's launch/sglang_jax_server.py."
        )
