"""Which backend JAX starts on, and whether it is the one that was asked for."""

import importlib.util
import logging
import shutil

import jax

from hs_jax.acting.sandbox.finding import Finding
from hs_jax.core.errors import EngineError, UserError

_CUDA = 'CUDA 13 needs NVIDIA driver 580 or later (see nvidia-smi), and the extra: pip install -e ".[cuda]"'
_ADVICE = {"cuda": _CUDA, "gpu": _CUDA, "tpu": 'A TPU needs free chips, and the extra: pip install -e ".[tpu]"'}


def checked_backend() -> str:
    """Never a CPU in place of what `JAX_PLATFORMS` names first. JAX itself passes over a GPU that it cannot see."""
    wanted = (jax.config.values["jax_platforms"] or "cpu").split(",")[0]
    if wanted == "cpu":
        return jax.default_backend()
    causes, log = list[BaseException | None](), logging.getLogger("jax._src.xla_bridge")

    def keep_cause(record: logging.LogRecord) -> bool:
        """JAX logs a plugin's failure with its traceback, and goes on."""
        causes.extend(record.exc_info[1:2] if record.exc_info else ())
        return not record.exc_info

    log.addFilter(keep_cause)
    try:
        if (backend := jax.default_backend()) != "cpu":
            return backend
    except (RuntimeError, AssertionError) as error:  # The second is for no backend at all.
        causes.append(error)
    finally:
        log.removeFilter(keep_cause)
    may_be_busy = wanted == "tpu" and importlib.util.find_spec("libtpu")  # So a launcher is to try again.
    raise (EngineError if may_be_busy else UserError)(
        f"JAX cannot use {wanted}, and the run will not fall back to the CPU: "
        f"{next(filter(None, map(str, causes)), 'it finds no device.')}\n{_ADVICE.get(wanted, 'Check JAX_PLATFORMS.')}"
    )


def examine_devices() -> Finding:
    subject = f"JAX {jax.__version__}"
    try:
        unused_gpu = checked_backend() == "cpu" and shutil.which("nvidia-smi")
    except (RuntimeError, UserError, EngineError) as error:
        return Finding(subject, str(error), "Repair the accelerator's install, or set JAX_PLATFORMS=cpu.")
    fix = f"The GPU is not used. {_CUDA}" if unused_gpu else ""
    return Finding(subject, f"{jax.device_count()} x {jax.devices()[0].device_kind}", fix, required=False)
