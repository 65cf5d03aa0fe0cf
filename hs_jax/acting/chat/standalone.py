"""Makes a model's folder prompt and stop under transformers as the model does in a run."""

import json
from pathlib import Path

from hs_jax.acting.chat.template import ChatTemplate
from hs_jax.core.files.models import TOOL_TEMPLATE, declared_stop_ids, read_generation_config

_FILES = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE}  # They override tokenizer_config.json.


def write_chat_files(template: ChatTemplate, folder: Path) -> None:
    """`folder` holds a copy of the model's own files. One that says the same already stays as it is."""
    if (sources := template.dialect.standalone()) != template.dialect.own:
        for name, file in _FILES.items():
            (folder / file).unlink(missing_ok=True)
            if name in sources:
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_text(sources[name], encoding="utf-8")
    if template.processor:
        template.processor.write_size(folder)
    generation = read_generation_config(folder)
    if generation.pop("stop_strings", None) or set(declared_stop_ids(folder)) != template.stop_ids:
        generation["eos_token_id"] = sorted(template.stop_ids)
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
