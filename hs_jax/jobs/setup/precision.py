"""What `model.dtype=auto` means for a run."""

import sys
from pathlib import Path

from hs_jax.core.config import changed
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import say
from hs_jax.jobs.setup.models import Model
from hs_jax.workdir.writer import Workdir

_NARROWEST_WIDTH = 512  # A narrower model spends too little of its time in matmuls to make up for the conversions.


def with_chosen_dtype(settings: Settings, model: Model | None, workdir: Workdir) -> Settings:
    """On a CPU a run resumes in the dtype that it last had. This is a job's first look at its devices."""
    if model is None:
        return settings
    from hs_jax.jobs.setup.devices import checked_backend  # An audit of an endpoint needs no JAX.
    from hs_jax.learning.model.architecture import read_architecture

    backend, dtype = checked_backend(), "bfloat16"
    if settings.model.dtype != "auto":
        return settings
    if backend == "cpu":
        # A plugin's engine is handed the weights, and may not expect bfloat16.
        faster = not settings.engine.plugin and bfloat16_is_faster(read_architecture(model.folder).width)
        dtype = "bfloat16" if faster else "float32"
        if workdir.has_progress():  # A release that did not record the dtype always computed in float32 here.
            dtype = "bfloat16" if workdir.read_record().dtype == "bfloat16" else "float32"
        if dtype == "bfloat16":
            say("Computing in bfloat16. To start a run in float32, add --config.model.dtype=float32.")
    return changed(settings, {"model.dtype": dtype})


def bfloat16_is_faster(width: int) -> bool:
    """On this CPU. XLA's matmuls have been timed on two kinds of bfloat16 unit: Intel's AMX and AMD's AVX-512."""
    cpu = cpu_features()
    return width >= _NARROWEST_WIDTH and ("amx_bf16" in cpu or {"AuthenticAMD", "avx512_bf16"} <= cpu)


def cpu_features() -> set[str]:
    """Its words without its numbers, some of which change from moment to moment."""
    return {word for word in _cpu_words() if word[0].isalpha()}


def _cpu_words() -> list[str]:
    """Its vendor and its flags are among them."""
    return Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
