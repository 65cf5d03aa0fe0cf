"""Keeps credentials out of the config, which is stored, printed and sent to other machines."""

import os
import re

from hs_jax.core.config import values_of
from hs_jax.core.errors import UserError
from hs_jax.core.redaction import has_url_credentials
from hs_jax.core.settings import Settings

_USUAL_NAME = re.compile(r"([A-Z_][A-Z0-9_]*)?")


def refuse_credentials(settings: Settings) -> None:
    """Also in keys that this command does not use. No message repeats the value."""
    for key, value in values_of(settings).items():
        if key.endswith(".key_variable") and not (value in os.environ or _USUAL_NAME.fullmatch(value)):
            raise UserError(f"{key} takes the name of an environment variable, without a $, and not the key itself.")
        if has_url_credentials(str(value)):
            raise UserError(
                f"{key} holds a URL with a credential, which would be stored. Take it out: keys are read only from "
                "the environment, as docs/security.md lists."
            )
