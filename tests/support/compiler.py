"""Tiny models spend most of their time in the compiler. Without LLVM's optimisations it takes a half to a quarter."""

import importlib.metadata


def quick_compiler():
    """Its variables. Only JAX 0.10 has the older, quicker code generator, whose flag others refuse."""
    is_older = importlib.metadata.version("jaxlib").startswith("0.10.")
    return {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false" * is_older}
