"""Takes secrets out of what is stored or shown: errors, which anyone's code may have worded, and configs."""

import os
import re
from collections.abc import Mapping
from typing import Any

_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SHORTEST_SECRET = 8  # A stand-in such as "none" would match ordinary words.
_URL_CREDENTIALS = (
    re.compile(r"(?<=://)[^/\s]+(?=@)()"),
    re.compile(r"([?&][\w.-]{0,40}(?:key|token|secret|password|signature|sig)=)[^&\s,'\"]+", re.IGNORECASE),
)
_URL_USER_OR_QUERY = re.compile(r"(?<=://)[^/\s]*@|\?[^,\s]*")


def hide_variables(text: str) -> str:
    """With `$NAME` for the value of each variable that holds a secret."""
    secrets = {value.strip(): name for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)}
    for value in sorted(secrets, key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${secrets[value]}")
    return text


def redact(text: str) -> str:
    """Without those values, and without the credentials in URLs."""
    text = hide_variables(text)
    for pattern in _URL_CREDENTIALS:
        text = pattern.sub(r"\1[hidden]", text)
    return text


def without_url_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """For a flat config that others will see. A URL loses its whole query, whatever the parameters are called."""
    return {key: _URL_USER_OR_QUERY.sub("", value) if "://" in str(value) else value for key, value in config.items()}


def has_url_credentials(text: str) -> bool:
    return "://" in text and any(pattern.search(text) for pattern in _URL_CREDENTIALS)
