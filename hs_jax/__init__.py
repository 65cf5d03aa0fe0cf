"""Train LLM agents that keep working when their harness changes.

What this module exports is the public API; everything else is internal. Names load on first use, so a
process that only runs episodes never imports JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hs_jax.core.config import default_config, load_config
    from hs_jax.core.errors import ContextOverflowError, ToolError, UserError
    from hs_jax.core.protocols import *  # noqa: F403
    from hs_jax.core.trajectory.episode import Episode, Grade, Status
    from hs_jax.core.trajectory.images import Image
    from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec
    from hs_jax.core.trajectory.store import read_episodes
    from hs_jax.core.trajectory.tree import Call, Tokens
    from hs_jax.jobs.evaluation.run import evaluate
    from hs_jax.jobs.training.export import export
    from hs_jax.jobs.training.run import sft, train

_EXPORTS = {
    "core.config": "default_config load_config",
    "core.errors": "ContextOverflowError ToolError UserError",
    "jobs.evaluation.run": "evaluate",
    "core.protocols": "Assignment Blueprint Chat CommandResult Compaction Component Endpoint Engine Feedback File "
    "FollowUp Grader Harness LimitReachedError PolicyEngine Sample SampleRequest Sandbox Scheduler Session "
    "ShownTool Suite Task Tool ToolResult",
    "jobs.training.export": "export",
    "jobs.training.run": "sft train",
    "core.trajectory.episode": "Episode Grade Status",
    "core.trajectory.images": "Image",
    "core.trajectory.messages": "Message Reply ToolCall ToolSpec",
    "core.trajectory.store": "read_episodes",
    "core.trajectory.tree": "Call Tokens",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
