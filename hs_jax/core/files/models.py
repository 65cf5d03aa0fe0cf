"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_json, user_path

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Everything but the weights: what a chat needs, and what an export carries over.
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    *PROCESSOR_FILES,  # A server refuses a model with a vision tower that lacks them.
)
WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
CARRIED = "carried.safetensors"  # In a workdir's model folder: the tensors that are never trained.
NAMED_WEIGHTS = "transformers_weights"  # In a config.json: a file to read in place of those.
NANO = Path(__file__).parents[2] / "nano" / "model"


def find_model(path: str, *, weights: bool) -> Path:
    """The local folder of the model `path`. A Hub id is downloaded, with its weights only if asked."""
    folder = NANO if path == "nano" else user_path(path)
    if not folder.is_dir():
        if path.startswith((".", "/", "~")) or path.count("/") > 1:
            raise UserError(f"model.path: {path} is not a folder.")
        folder = _download(path, weights)
    if not (folder / "config.json").is_file():
        raise UserError(f"model.path: {path} has no config.json. Name a Hugging Face model folder or id.")
    config = read_json(folder / "config.json")
    if not (isinstance(config, dict) and isinstance(config.get("text_config") or {}, dict)):
        raise UserError(f"model.path: the config.json of {path} must hold an object, and so must its text_config.")
    return folder.resolve()


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's keys, which a model with a vision tower nests. Its head is tied as the outer keys say."""
    outer = {key: config[key] for key in ("tie_word_embeddings", "quantization_config") if key in config}
    return {**config, **(config.get("text_config") or {}), **outer}


def read_context_tokens(folder: Path) -> int:
    if not (positions := text_config(read_json(folder / "config.json")).get("max_position_embeddings")):
        raise UserError(f"model.path: {folder / 'config.json'} lacks max_position_embeddings.")
    return positions


def read_generation_config(folder: Path) -> dict[str, Any]:
    """Without that file, transformers takes the special ids from config.json."""
    if (file := folder / "generation_config.json").is_file():
        return read_json(file)
    config = text_config(read_json(folder / "config.json"))
    return {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}


def declared_stop_ids(folder: Path) -> list[int]:
    declared = read_generation_config(folder).get("eos_token_id")
    return declared if isinstance(declared, list) else [] if declared is None else [declared]


def weight_files(folder: Path) -> list[str]:
    """Those that transformers reads. It prefers one file to an index, which an earlier save may have left."""
    sharded = (folder / WEIGHT_INDEX).is_file() and not (folder / WEIGHTS).is_file()
    name = read_json(folder / "config.json").get(NAMED_WEIGHTS) or (WEIGHT_INDEX if sharded else WEIGHTS)
    if not isinstance(name, str) or ".." in Path(name).parts or Path(name).is_absolute():
        raise UserError(f"model.path: {NAMED_WEIGHTS} in {folder / 'config.json'} must name a file of that folder.")
    if not name.endswith(".index.json"):
        return [name]
    try:
        return sorted(set(read_json(folder / name)["weight_map"].values()))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"model.path: {folder / name} has no weight_map from tensors to files.") from error


def copy_description(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name in DESCRIPTION_FILES:
        if (source / name).is_file():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)


def _download(model_id: str, weights: bool) -> Path:
    from hs_jax.core.files.hub import fetch_description, fetch_into

    try:
        folder = fetch_description(model_id, [*DESCRIPTION_FILES, *[WEIGHTS, WEIGHT_INDEX] * weights])
        fetch_into(folder, model_id, weight_files(folder) if weights else [])
    except Exception as error:
        raise UserError(
            f"model.path: {model_id} is not a folder and could not be fetched from the Hugging Face Hub "
            f"({_reason(error)}). Check the spelling, the network, and HF_TOKEN if the model is gated."
        ) from error
    return folder


def _reason(error: BaseException) -> str:
    """The Hub's client wraps the answer that names the file in advice to check the connection."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    cause = error.__cause__ or error if isinstance(error, LocalEntryNotFoundError) else error
    return " ".join(str(cause).split()) or type(cause).__name__
