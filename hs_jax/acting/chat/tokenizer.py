"""Tokenises a rendered chat so that only the template can produce control tokens.

Outside text is `shield`ed before the template sees it: a marker splits each control token in it, which also
hides it from the template's own string checks. `encode` takes the markers out again and reads what they had
split as ordinary characters. A reply may hold more than outside text may: all that does not frame a turn.
"""

import json
import re
import secrets
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

from hs_jax.acting.chat.parsing import REPLY_TAGS
from hs_jax.core.files.text import LONE_SURROGATE


class ShieldingTokenizer:
    def __init__(self, original: Tokenizer, markup: str) -> None:
        """`markup` holds every token that the chat template can write, and those that end a reply."""
        self._original = original
        original.no_truncation()
        original.no_padding()
        original.encode_special_tokens = False
        # Unguessable, and never part of any output, so results do not depend on them.
        self._marker, self._prefix = secrets.token_hex(12), f"\ue000{secrets.token_hex(12)}"

        # A copy of the tokenizer knows the control tokens only under secret names.
        description = json.loads(original.to_str())
        controls = [token for token in description["added_tokens"] if _is_control(token, markup)]
        self.control_ids: dict[str, int] = {token["content"]: token["id"] for token in controls}
        # The copy matches control tokens before it normalises, which can move a space. The original is exact, but its
        # normaliser may make one of other characters, or hide a special token.
        folds = original.normalizer and not original.normalizer.normalize_str("\uff21").endswith("\uff21")
        self._original_is_safe = not (folds or any(token["special"] and token["normalized"] for token in controls))
        kept = {token["content"]: token["id"] for token in description["added_tokens"]}
        for token in controls:
            token["content"] = self._prefix + token["content"]
            token["normalized"] = False
        self._renamed = Tokenizer.from_str(json.dumps(description))
        self._original_id = {
            self._renamed.token_to_id(token["content"]): kept[token["content"].removeprefix(self._prefix)]
            for token in description["added_tokens"]
        }

        self._control = re.compile(_any_of(self.control_ids))
        framing = [name for name in self.control_ids if name in markup and name not in REPLY_TAGS]
        self._first_character = {
            in_reply: re.compile(f"(?={_any_of(framing if in_reply else self.control_ids)}).", re.DOTALL)
            for in_reply in (False, True)
        }

    def shield(self, value: Any, in_reply: bool = False) -> Any:
        """Makes every string in a JSON-like value safe to hand to a template."""
        if isinstance(value, str):
            text = LONE_SURROGATE.sub("\ufffd", value)
            return self._first_character[in_reply].sub(lambda match: match[0] + self._marker, text)
        if isinstance(value, dict):
            return {self.shield(key, in_reply): self.shield(item, in_reply) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shield(item, in_reply) for item in value]
        return value

    def has_shielded(self, rendered: str) -> bool:
        return self._marker in rendered

    def encode(self, rendered: str) -> list[int]:
        if self._original_is_safe and not self.has_shielded(rendered):
            return self._original.encode(rendered, add_special_tokens=False).ids
        text = self._control.sub(lambda match: self._prefix + match[0], rendered).replace(self._marker, "")
        ids = self._renamed.encode(text, add_special_tokens=False).ids
        return [self._original_id.get(token, token) for token in ids]

    def decode(self, ids: list[int]) -> str:
        return str(self._original.decode(ids, skip_special_tokens=False))


def _is_control(token: dict[str, Any], markup: str) -> bool:
    """Qwen does not flag <tool_call> or <|file_sep|> as special, but they steer the model all the same."""
    name = token["content"]
    steers = name in markup or name in REPLY_TAGS or name.startswith("<|")
    return len(name) > 1 and (token["special"] or (name[0] in "<[" and name[-1] in ">]" and steers))


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
