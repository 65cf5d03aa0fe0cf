"""What `model.path` names: the bundled model, a Hugging Face folder or id, or a step of a training workdir."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hs_jax.acting.chat.template import ChatTemplate, load_template
from hs_jax.acting.harness.wording import load_wording
from hs_jax.core.config import changed
from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.models import DESCRIPTION_FILES, PROCESSOR_FILES, TOOL_TEMPLATE, find_model
from hs_jax.core.files.text import read_json, user_path
from hs_jax.core.settings import ModelSettings, Settings
from hs_jax.core.terminal import warn
from hs_jax.workdir.layout import TOOL_SYNTAX, Parent
from hs_jax.workdir.reader import StoredRun

WORDING_KEY = "hs_jax_wording"  # In a config.json: the name and digest of the only wording that the model knows.
_SAMPLE_BYTES = 1 << 20


@dataclass(frozen=True)
class Model:
    path: str
    folder: Path  # Of the config and tokenizer.
    workdir: StoredRun | None = None
    step: int = 0
    copy_of: Parent | None = None  # Then `workdir` is a branch, and these are the weights that it began with.
    own_syntax: bool = True  # Of tool calls. Otherwise they are in Hermes form.

    def template(self, settings: ModelSettings) -> ChatTemplate:
        return load_template(self.folder, settings.thinking, self.own_syntax, settings.image_size)

    def fingerprints(self, settings: ModelSettings) -> dict[str, str]:
        return {"model.path": self.fingerprint(), TOOL_SYNTAX: self.template(settings).dialect.syntax.name}

    @property
    def trained_under(self) -> Sequence[str]:
        if self.copy_of:
            return self.copy_of.trained_under
        return self.workdir.read_record().trained_under if self.workdir else ()

    def fingerprint(self) -> str:
        """Of the config and tokenizer, and enough of local weights to tell one training from another."""
        if self.copy_of:
            return self.copy_of.fingerprint
        digest = hashlib.sha256(str(self.step).encode())
        left_out = (TOOL_TEMPLATE, *PROCESSOR_FILES)  # Stored digests lack these.
        files = (self.folder / name for name in DESCRIPTION_FILES if name not in left_out)
        for file in filter(Path.is_file, files):
            digest.update(file.read_bytes())
        if self.workdir:
            metadata = self.workdir.checkpoints / str(self.step) / "_CHECKPOINT_METADATA"
            if not metadata.exists():
                raise UserError(f"The checkpoint {metadata.parent} is incomplete. Copy it again, or set model.step.")
            digest.update(metadata.read_bytes())
        elif self.path == "nano" or user_path(self.path).is_dir():
            for file in sorted(self.folder.glob("model*.safetensors")):
                with file.open("rb") as weights:
                    weights.seek(max(file.stat().st_size - _SAMPLE_BYTES, 0))
                    digest.update(weights.read())
        return digest.hexdigest()


def locate_model(settings: ModelSettings) -> Model:
    if not settings.path:
        raise UserError("model.path is not set. Add --config.model.path=...")
    if workdir := StoredRun.at(settings.path):
        return Model(settings.path, workdir.model, workdir, workdir.kept_step(settings.step or None))
    if is_url(settings.path):
        raise UserError(f"model.path: {settings.path} is not a workdir. Copy any other model to a local folder.")
    if settings.step:
        raise UserError(f"model.step is set, but {settings.path} is not a training workdir.")
    return Model(settings.path, find_model(settings.path, weights=False))


def start_of(branch: StoredRun, path: str, parent: Parent) -> Model:
    return Model(path, branch.model, branch, parent.step, parent)


def with_tool_syntax(model: Model, settings: ModelSettings, workdir: StoredRun | None = None) -> Model:
    """By default a run in `workdir` goes on as it began, and a trained model calls tools as it was taught to."""
    if settings.tool_syntax != "auto":
        return replace(model, own_syntax=settings.tool_syntax == "own")
    earlier = workdir if workdir and workdir.exists() and workdir.has_progress() else model.workdir
    return replace(model, own_syntax=not (earlier and earlier.read_record().used_hermes))


def with_pinned_wording(settings: Settings, model: Model) -> Settings:
    """A model that knows one wording gets it by default, and a change to that wording is an error."""
    if not (pin := read_json(model.folder / "config.json").get(WORDING_KEY)):
        return settings
    wording = settings.harnesses.wording or pin["name"]
    if load_wording(wording).digest != pin["sha256"]:
        if wording == pin["name"]:
            raise UserError(f"The {wording} wording has changed since {model.path} was built on it. Rebuild the model.")
        warn(f"{model.path} knows only the {pin['name']} wording, but harnesses.wording is {wording}.")
    return changed(settings, {"harnesses.wording": wording})
