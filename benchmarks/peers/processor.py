"""The machine's CPU, as Linux describes it."""

import platform
import sys
from pathlib import Path

_BFLOAT16_UNITS = {"amx_bf16", "avx512_bf16", "bf16"}  # The last is Arm's.


def cpu_name() -> str:
    """With the numbers of its generation, since a cloud may say no more than "AMD EPYC"."""
    cpu = _described()
    if "model name" not in cpu:
        return platform.processor() or platform.machine()
    return f"{cpu['model name']} (family {cpu.get('cpu family')}, model {cpu.get('model')})"


def has_bfloat16_units() -> bool:
    cpu = _described()
    return not _BFLOAT16_UNITS.isdisjoint(cpu.get("flags", cpu.get("Features", "")).split())


def _described() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
