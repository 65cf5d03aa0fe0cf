"""The benchmarks' model: a Qwen3 or a Qwen3.5 with random weights, either small or of a published shape.

Random weights never call a tool. So the model for whole steps has a Markov chain written into its embedding and
its head: some words, a call, and the end of the turn. Every trainer then samples it in its ordinary way.
"""

import importlib.util
import itertools
import string
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

VOCABULARY = 8192
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
_CALL = '\n{"name": "look_up", "arguments": {"topic": "next"}}\n'
_STAGES, _STAY = 8, 2 / 3  # A reply has 24 words on average, give or take 7.


class Size(NamedTuple):
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    stored: str  # The dtype of the file.
    recurrent_heads: int = 0  # They make it a Qwen3.5.


SIZES = {
    "29m": Size(VOCABULARY, 512, 1536, 8, 8, 4, 64, "float32"),
    "1.7b": Size(151_936, 2048, 6144, 28, 16, 8, 128, "bfloat16"),
    "qwen3.5-33m": Size(VOCABULARY, 512, 1536, 8, 4, 1, 128, "float32", recurrent_heads=8),
    "qwen3.5-2b": Size(248_320, 2048, 6144, 24, 8, 2, 256, "bfloat16", recurrent_heads=16),
}


def write_model(folder: Path, size: Size, shrink: int, calls_tools: bool = False) -> Path:
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=_tokenizer(),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
    )
    if calls_tools:  # The other benchmarks see only ids, and run without trl.
        templates = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
        tokenizer.chat_template = (templates / "qwen3_instruct_2507.jinja").read_text()
    tokenizer.save_pretrained(folder)
    layers, hybrid = max(size.layers // shrink**2, 2), {}
    if heads := size.recurrent_heads:
        hybrid = {f"linear_num_{kind}_heads": heads for kind in ("key", "value")}
        hybrid |= {f"linear_{kind}_head_dim": size.width // heads // shrink for kind in ("key", "value")}
        hybrid["full_attention_interval"] = min(layers, 4)
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text" if hybrid else "qwen3",
        vocab_size=max(size.vocabulary // shrink**2, VOCABULARY),
        hidden_size=size.width // shrink,
        intermediate_size=size.mlp_width // shrink,
        num_hidden_layers=layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        head_dim=size.head_width // shrink,
        max_position_embeddings=32_768,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=not calls_tools,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
        **hybrid,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # A CPU is slow to draw 1.7B weights.
        model = transformers.AutoModelForCausalLM.from_config(config)
    # As transformers starts them, heads forget within a token. Its own gradient of their decay is then too inexact.
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            torch.nn.init.uniform_(weight, -7, -2)
    if calls_tools:
        states, logits = _chain(tokenizer.convert_tokens_to_ids(["<tool_call>", _CALL, "</tool_call>", "<|im_end|>"]))
        with torch.no_grad():
            # This entry dwarfs the others, so the final norm leaves it at the root of the width.
            model.model.embed_tokens.weight[range(VOCABULARY), states.tolist()] = 1000.0
            model.lm_head.weight[:, : logits.shape[1]] = (
                torch.tensor(logits, device=model.device) / config.hidden_size**0.5
            )
    model.to(getattr(torch, size.stored)).save_pretrained(folder)
    return folder


def _chain(ending: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The state that each token leads to, and each token's logit in each state. All but words lead to state 0."""
    words = np.arange(1000, 8000).reshape(_STAGES, -1)
    states, logits = np.zeros(VOCABULARY, int), np.full((VOCABULARY, _STAGES + len(ending) - 1), -40.0)
    for stage, (own, following) in enumerate(zip(words, [*words[1:], ending[:1]], strict=True)):
        states[own] = stage
        logits[own, stage], logits[following, stage] = np.log(_STAY / len(own)), np.log((1 - _STAY) / len(following))
    for state, (token, following) in enumerate(itertools.pairwise(ending), start=_STAGES):
        states[token], logits[following, state] = state, 0
    return states, logits


def _tokenizer() -> Any:
    """Bytes, and enough strings of two and three letters to fill the vocabulary."""
    import tokenizers

    alphabet, letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), string.ascii_lowercase
    pairs = list(itertools.product(letters, letters))
    merges = [*pairs, *((a + b, c) for (a, b), c in itertools.product(pairs, letters))]
    merges = merges[: VOCABULARY - len(alphabet) - len(_SPECIAL) - len(_TAGS) - 1]
    vocabulary = {token: index for index, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens([*_TAGS, _CALL])
    return tokenizer
