import re
from pathlib import Path

import hs_jax
from hs_jax.config import flatten

DOCS = Path(__file__).parents[1] / "docs"


def test_every_config_key_is_documented_with_its_default():
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", (DOCS / "configuration.md").read_text(), re.MULTILINE)
    defaults = flatten(hs_jax.default_config().to_dict())
    assert dict(rows) == {key: f"`{value}`" if value != "" else "" for key, value in defaults.items()}


def test_every_public_name_loads_and_is_documented():
    text = (DOCS / "extending.md").read_text()
    assert [name for name in hs_jax.__all__ if not (getattr(hs_jax, name) and f"`{name}" in text)] == []
