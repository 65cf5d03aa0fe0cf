"""How large a run's servers must be, for those who start, plan and check them."""

from hs_jax.settings import SglangSettings

_MARGIN_TOKENS = 8  # A server keeps a few positions of its context to itself.


def chips_to_launch(settings: SglangSettings) -> int:
    """Servers that the config names are the user's to run."""
    return 0 if settings.servers else settings.chips


def context_length_for(longest_sequence: int) -> int:
    return longest_sequence + _MARGIN_TOKENS
