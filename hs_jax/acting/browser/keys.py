"""From the names of keys, as models write them, to the events of a US keyboard."""

from collections.abc import Iterator
from typing import Any

from hs_jax.core.errors import ToolError

_MODIFIERS = {"alt": 1, "control": 2, "ctrl": 2, "meta": 4, "cmd": 4, "shift": 8}
_SHIFT = _MODIFIERS["shift"]
_CODES = {
    **{"Backspace": 8, "Tab": 9, "Enter": 13, "Escape": 27, " ": 32, "PageUp": 33, "PageDown": 34, "End": 35},
    **{"Home": 36, "ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40, "Delete": 46},
}
_NAMES = {name.lower().removeprefix(start): name for name in _CODES for start in ("", "arrow")}
_NAMES |= {"return": "Enter", "\n": "Enter", "\t": "Tab", "esc": "Escape", "space": " ", "del": "Delete"}


def chord_events(chord: str) -> list[dict[str, Any]]:
    """Of one key and its modifiers, as in Control+a."""
    held, plus, key = chord[:-1].rpartition("+")
    names = [name.strip().lower() for name in held.split("+")] if plus else []
    key = (key + chord[-1:]).strip() or chord[-1:]
    if not (set(names) <= set(_MODIFIERS) and (len(key) == 1 or key.lower().replace("_", "") in _NAMES)):
        known = ", ".join(name for name in _CODES if name.strip())
        raise ToolError(f"unknown key {chord!r}. Write one character, Space, {known}, or a chord such as Control+a.")
    return list(key_events(key, sum({_MODIFIERS[name] for name in names})))


def key_events(key: str, modifiers: int = 0) -> Iterator[dict[str, Any]]:
    """Down and up."""
    key = _NAMES.get(key.lower().replace("_", ""), key)
    code = _CODES.get(key) or (ord(key.upper()) if key.isascii() and key.isalnum() else 0)
    text = "\r" if key == "Enter" else key if len(key) == 1 and not modifiers & ~_SHIFT else ""
    event = {"key": key, "windowsVirtualKeyCode": code, "modifiers": modifiers}
    yield event | {"type": "keyDown" if text else "rawKeyDown", "text": text.upper() if modifiers == _SHIFT else text}
    yield event | {"type": "keyUp"}
