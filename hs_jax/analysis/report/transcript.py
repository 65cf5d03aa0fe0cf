"""An episode in the form that the page shows, compressed so that it costs nothing until it is opened."""

import base64
import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from hs_jax.analysis.report.pictures import pictures_of
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.images import Image
from hs_jax.core.trajectory.messages import Message, ToolSpec
from hs_jax.core.trajectory.tree import Call, Tokens

MOST_CHARACTERS = 6000  # Of one text.
_MOST_TOKENS = 2000  # Of one reply.


def pack(episode: Episode, weights: Mapping[str, float], tokenizer: Tokenizer | None, file: object = "") -> str:
    """`weights` are those of the loss, by role and for `dead` calls. Without them nothing counts as trained.

    The episode's images are found by its `file`.
    """
    grade = episode.grade
    shown = {
        "error": _clip(episode.error),
        "grader": _clip(grade.output) if grade else "",
        "files": _clip("\n".join(f"{change}: {path}" for path, change in episode.changed_files.items())),
        "calls": [_call(call, weights, tokenizer) for call in episode.calls],
        "messages": [] if episode.calls else list(map(_message, episode.messages)),
        "screens": [
            _image(one.image) | {"action": _clip(one.action, 200), "point": one.point} for one in episode.screens
        ],
        "pictures": pictures_of(episode, file),
    }
    return base64.b64encode(zlib.compress(json.dumps(shown, separators=(",", ":")).encode())).decode()


def _call(call: Call, weights: Mapping[str, float], tokenizer: Tokenizer | None) -> dict[str, Any]:
    return {
        "parent": call.parent,
        "role": call.role,
        "dead": call.dead,
        "weight": weights.get(call.role, 0) * (weights.get("dead", 0) if call.dead else 1),
        "tools": list(map(_tool, call.tools)),
        "messages": list(map(_message, call.messages)),
        "reply": _message(call.reply.message),
        "truncated": call.reply.truncated,
        "sampled": len(call.tokens.sampled) if call.tokens else None,
        "tokens": _tokens(call.tokens, tokenizer) if call.tokens and tokenizer else None,
    }


def _tool(tool: ToolSpec) -> list[str]:
    return [tool.name, _clip(f"{tool.description}\n{json.dumps(tool.parameters, ensure_ascii=False)}", 1500)]


def _message(message: Message) -> dict[str, Any]:
    calls = [[call.name, _clip(json.dumps(call.arguments, ensure_ascii=False))] for call in message.tool_calls]
    shown = {"role": message.role, "text": _clip(message.content), "thought": _clip(message.reasoning), "calls": calls}
    return shown | ({"images": list(map(_image, message.images))} if message.images else {})


def _image(image: Image) -> dict[str, Any]:
    return {"name": image.name, "width": image.width, "height": image.height}


def _tokens(tokens: Tokens, tokenizer: Tokenizer) -> dict[str, Any]:
    sampled = tokens.sampled[:_MOST_TOKENS]
    return {
        "context": _clip(tokenizer.decode(tokens.context, skip_special_tokens=False)),
        "pieces": [tokenizer.decode([token], skip_special_tokens=False) for token in sampled],
        "percents": [round(100 * math.exp(p)) if p <= 0 else 100 for p in tokens.logprobs[:_MOST_TOKENS]],
    }


def _clip(text: str, most: int = MOST_CHARACTERS) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[the report leaves out {len(text) - most:,} characters]\n{text[-most // 2 :]}"
