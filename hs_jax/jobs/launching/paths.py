"""What becomes of the paths in a config when the run takes place on VMs, in a copy of the current folder."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from hs_jax.core.errors import UserError
from hs_jax.core.files.text import user_path

_URL = re.compile(r"\w+://[^,]*")
_LEFT_OUT = ("runs", "dist")  # With hidden names, as `pack` in launch/tpu.sh has it.


def only_on_the_vms(values: Iterable[str]) -> list[str]:
    """What lies in a bucket, or outside the checkout and not on this machine. Refuses what would not be copied."""
    found = []
    for value in values:
        found += [url for url in _URL.findall(value) if url.startswith("gs://")]
        for word in _words(value):
            first, exists = os.path.normpath(word).split("/")[0], os.path.exists(user_path(word))  # noqa: PTH110
            if exists and (first in _LEFT_OUT or first.startswith(".")) and first != ".":
                raise UserError(f"{word} is not copied to the workers. Link it into the checkout: ln -s PATH NAME.")
            if not exists and word.startswith(("/", "~", "../")):
                found.append(word)
    return found


def outside_the_checkout(values: Iterable[str]) -> list[str]:
    """A config may make its paths absolute, from `__file__`. Within the checkout, those hold on the VMs too."""
    paths = {word: user_path(word) for value in values for word in _words(value)}
    return [word for word, path in paths.items() if path.is_absolute() and not path.is_relative_to(Path.cwd())]


def absolute_in_the_checkout(values: Iterable[str]) -> dict[str, Path]:
    """With the relative path of each. The copy lies elsewhere, so typed paths like these do not lead into it."""
    paths = {word: user_path(word) for value in values for word in _words(value) if word.startswith(("/", "~/"))}
    return {word: path.relative_to(Path.cwd()) for word, path in paths.items() if path.is_relative_to(Path.cwd())}


def _words(value: str) -> list[str]:
    """The parts of lists, plugins and options that look like paths. What they mean is for the loaders to say."""
    words = map(str.strip, re.split(r"[,:@=]", _URL.sub("", value)))
    return [word for word in words if "/" in word or word.startswith(".")]
