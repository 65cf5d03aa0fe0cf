"""docs/architecture.md, the folders and the rules that import-linter holds tell one story."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text()


def test_the_diagram_has_the_layers_that_imports_are_held_to():
    diagram = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1]
    drawn = [names for line in diagram.splitlines() if (names := re.findall(r"│ (\w+)/", line))]
    layers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    assert drawn == [layer.split(" | ") for layer in layers]
    assert {name for names in drawn for name in names} == {p.parent.name for p in ROOT.glob("hs_jax/*/__init__.py")}


def test_every_file_that_the_page_names_exists():
    named = re.findall(r"`(\w+/[\w/.]*)`", PAGE)
    assert len(named) > 11
    assert [name for name in named if not (ROOT / "hs_jax" / name.removeprefix("hs_jax/")).exists()] == []
