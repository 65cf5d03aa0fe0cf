"""Chooses an episode's chat."""

from typing import Any

from hs_jax.acting.chat.budget import TokenBudget
from hs_jax.acting.chat.recording import RecordingChat
from hs_jax.acting.chat.template import ChatTemplate
from hs_jax.acting.chat.text import TextChat
from hs_jax.core.plugins import load_plugin
from hs_jax.core.protocols import Chat
from hs_jax.core.settings import RolloutSettings


def make_budget(template: ChatTemplate | None, settings: RolloutSettings) -> TokenBudget:
    """An endpoint's context is not known, so there only the settings bind."""
    whole = settings.max_prompt_tokens + settings.max_response_tokens
    return TokenBudget(settings, template.context_tokens if template else whole)


def make_chat(engine: Any, template: ChatTemplate | None, budget: TokenBudget, seed: int, group: str = "") -> Chat:
    """`engine` is an `Engine` if there is a template, and else a `TextEngine`."""
    chat: Chat = RecordingChat(engine, template, budget, seed, group) if template else TextChat(engine, budget, seed)
    return load_plugin(budget.settings.chat)(chat) if budget.settings.chat else chat
