"""How large a run's servers must be, for those who start, plan and check them."""

from hs_jax.core.errors import UserError
from hs_jax.core.settings import Settings

_MARGIN_TOKENS = 8  # A server keeps a few positions of its context to itself.


def chips_to_launch(settings: Settings) -> int:
    """Servers that the config names are the user's to run."""
    chips = 0 if settings.sglang.servers else settings.sglang.chips
    if chips and settings.engine.plugin:
        raise UserError("engine.plugin replaces the SGLang servers. Add --config.sglang.chips=0.")
    return chips


def context_length_for(longest_sequence: int) -> int:
    return longest_sequence + _MARGIN_TOKENS
