"""Train LLM agents that keep working when their harness changes.

What this module exports is the public API; everything else is internal. Names load on first use, so a
process that only runs episodes never imports JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hs_jax.config import default_config, load_config
    from hs_jax.errors import ContextOverflowError, ToolError, UserError
    from hs_jax.evaluation.run import evaluate
    from hs_jax.protocols import *  # noqa: F403
    from hs_jax.training.export import export
    from hs_jax.training.run import sft, train
    from hs_jax.trajectory.episode import Episode, Grade, Status
    from hs_jax.trajectory.messages import Message, Reply, ToolCall, ToolSpec
    from hs_jax.trajectory.store import read_episodes
    from hs_jax.trajectory.tree import Call, Tokens

_EXPORTS = {
    "config": "default_config load_config",
    "errors": "ContextOverflowError ToolError UserError",
    "evaluation.run": "evaluate",
    "protocols": "Assignment Blueprint Chat CommandResult Compaction Component Endpoint Engine Feedback File "
    "FollowUp Grader Harness LimitReachedError PolicyEngine Sample SampleRequest Sandbox Scheduler Session "
    "ShownTool Suite Task Tool ToolResult",
    "training.export": "export",
    "training.run": "sft train",
    "trajectory.episode": "Episode Grade Status",
    "trajectory.messages": "Message Reply ToolCall ToolSpec",
    "trajectory.store": "read_episodes",
    "trajectory.tree": "Call Tokens",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
