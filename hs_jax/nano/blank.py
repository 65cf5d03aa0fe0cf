"""nano before it has learned anything: a tokenizer fitted to the demonstrations, and random weights."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from hs_jax.acting.chat.template import load_template
from hs_jax.acting.chat.tokenise import Tokeniser
from hs_jax.acting.harness.wording import load_wording
from hs_jax.acting.tasks.builtin.words import FOLDERS, KEYS, STEMS, WORDS
from hs_jax.core.files.models import NANO
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.tree import tokens_of
from hs_jax.jobs.setup.models import WORDING_KEY
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import save_model
from hs_jax.learning.model.weights import weight_table
from hs_jax.nano.teacher import WORDING

_CONTROLS = ["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"]
_WHOLE_WORDS = [*WORDS, *KEYS, *STEMS, *FOLDERS]  # One token each in any context, so that they are easy to copy.
_VOCABULARY = 1024
_CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": _VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": True,
}


def write_blank_model(out: Path, demonstrations: Iterable[Episode]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bytes_only = _describe(Path(scratch, "bytes"), _fit_tokenizer([]))
        description = _describe(Path(scratch, "fitted"), _fit_tokenizer(_texts(demonstrations, bytes_only)))
        random = np.random.default_rng(0)
        weights = {
            name: np.ones(weight.shape) if name.endswith("norm") else random.normal(0, 0.04, weight.shape)
            for name, weight in weight_table(read_architecture(description)).items()
        }
        save_model(weights, description, out)


def _texts(episodes: Iterable[Episode], folder: Path) -> Iterator[str]:
    """The stretches of text between whole tokens, with prompts and replies apart, as they are tokenised."""
    template, whole = load_template(folder), re.compile("|".join(map(re.escape, _CONTROLS + _WHOLE_WORDS)))
    for episode in episodes:
        for tokens in map(tokens_of, Tokeniser(template).episode(episode.calls)):
            for ids in (tokens.context, tokens.sampled):
                yield from whole.split(template.decode(ids))


def _fit_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """Byte-level BPE whose tokens may span words, which keeps an episode near a hundred tokens."""
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(r"\n"), "merged_with_previous"), byte_level]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY - len(_CONTROLS) - len(_WHOLE_WORDS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=24,
        min_frequency=50,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(_CONTROLS)
    tokenizer.add_tokens(_WHOLE_WORDS)
    return tokenizer


def _describe(folder: Path, tokenizer: Tokenizer) -> Path:
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    shutil.copyfile(NANO / "chat_template.jinja", folder / "chat_template.jinja")
    pin = {"name": WORDING, "sha256": load_wording(WORDING).digest}
    files = {
        "config.json": _CONFIG | {"eos_token_id": tokenizer.token_to_id("<|im_end|>"), WORDING_KEY: pin},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    return folder
