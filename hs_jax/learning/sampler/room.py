"""Divides `engine.cache_gb` between the pages of attention and the slots of recurrent layers."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from hs_jax.core.errors import UserError
from hs_jax.core.settings import EngineSettings
from hs_jax.learning.model.architecture import Architecture, Recurrence
from hs_jax.learning.sampler.pages import PAGE_TOKENS
from hs_jax.learning.sampler.snapshots import FEWEST_SLOTS


class Room(NamedTuple):
    pages: int
    slots: int = 0


def slot_shapes(r: Recurrence) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of one layer's state and tail."""
    return (r.key_heads, r.group, r.key_width, r.value_width), (r.key_heads, r.taps - 1, r.channels)


def slot_bytes(a: Architecture) -> int:
    return 4 * len(a.recurrent_layers) * sum(map(math.prod, slot_shapes(a.recurrence))) if a.recurrence else 0


def token_bytes(a: Architecture, dtype: jnp.dtype) -> int:
    """Of its keys and values."""
    return 2 * len(a.attention_layers) * a.kv_heads * a.head_width * dtype.itemsize


def room_for(a: Architecture, settings: EngineSettings, dtype: jnp.dtype, max_tokens: int) -> Room:
    """Slots take up to half. Twice what a full batch can hold leaves room for episodes that are between two turns."""
    cache, page, slot = int(settings.cache_gb * 2**30), PAGE_TOKENS * token_bytes(a, dtype), slot_bytes(a)
    sequence_pages = math.ceil(max_tokens / PAGE_TOKENS)
    if cache < (least := (sequence_pages + 1) * page + FEWEST_SLOTS * slot):
        raise UserError(
            f"engine.cache_gb={settings.cache_gb:g} cannot hold one sequence of {max_tokens} tokens. Raise it "
            f"to {math.ceil(least / 2**30 * 100) / 100}, or lower rollout.max_response_tokens."
        )
    slots = min(FEWEST_SLOTS + (cache - least) // 2 // slot, 4 * settings.max_batch + 1) if slot else 0
    return Room(min((cache - slots * slot) // page, 2 * settings.max_batch * sequence_pages + 1), slots)


def advice_on_slots(a: Architecture, settings: EngineSettings, room: Room, episodes: int) -> str:
    """Empty if each of so many episodes can keep its state from turn to turn, or if the cache is not the limit."""
    wanted = min(episodes * 5 // 4, 4 * settings.max_batch)
    if not 0 < room.slots < wanted:
        return ""
    enough = math.ceil(settings.cache_gb + 2 * (wanted - room.slots) * slot_bytes(a) / 2**30)
    return (
        f"engine.cache_gb={settings.cache_gb:g} holds {room.slots} recurrent states, so with {episodes} episodes at a "
        f"time many prompts will be read again. Raise it to {enough}, or lower rollout.concurrency."
    )
