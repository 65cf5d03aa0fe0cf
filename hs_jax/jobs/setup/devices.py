"""The doctor's look at JAX."""

import shutil

import jax

from hs_jax.acting.sandbox.doctor import Finding


def examine_devices() -> Finding:
    subject = f"JAX {jax.__version__}"
    try:
        devices = jax.devices()
    except RuntimeError as error:
        return Finding(subject, str(error), "Repair the accelerator's install, or set JAX_PLATFORMS=cpu.")
    unused_gpu = devices[0].platform == "cpu" and shutil.which("nvidia-smi")
    fix = 'To use the GPU, install the extra: pip install -e ".[cuda]"' if unused_gpu else ""
    return Finding(subject, f"{len(devices)} x {devices[0].device_kind}", fix, required=False)
