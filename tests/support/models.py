"""Small random models, written by transformers, and PyTorch's view of any model."""

import functools
import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

import hs_jax
from hs_jax.core.settings import MeshSettings
from hs_jax.learning.kernels.tree_attention import tree_attention
from hs_jax.learning.kernels.tree_recurrence import tree_recurrence
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.model.layer import Surroundings
from hs_jax.learning.model.ops import policy_logits, rope_table
from hs_jax.learning.model.sharding import make_mesh
from hs_jax.learning.model.weights import weight_table
from hs_jax.learning.update.rows import CHUNK

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VALID_IDS, VOCABULARY = 1009, 1024
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_UNFLAGGED = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]  # As Qwen's.
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def real_template(name):
    """A vendor's chat template, from the copies that trl ships."""
    return (TEMPLATES / f"{name}.jinja").read_text()


@functools.cache
def _tokenizer_json():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, show_progress=False)
    templates = (Path(hs_jax.__file__).parent / "acting" / "harness" / "templates").glob("*.*")
    tokenizer.train_from_iterator([path.read_text() for path in sorted(templates)], trainer)
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(_UNFLAGGED)
    return tokenizer.to_str()


def write_model(folder, kind="qwen3", chat_template="qwen3_instruct_2507", seed=0, vision=None, **changes):
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_tokenizer_json()),
        eos_token="<|im_end|>",
        bos_token="<|endoftext|>",
        chat_template=real_template(chat_template),
    )
    tokenizer.save_pretrained(folder)
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
        "initializer_range": 0.1,
        "tie_word_embeddings": True,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(seed)
    shape |= changes
    if vision:
        parts = {"text_config": shape, "vision_config": vision, "tie_word_embeddings": shape["tie_word_embeddings"]}
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(kind, **parts))
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **shape))
    with torch.no_grad():  # Norms and biases start all alike, which would hide two of them swapped.
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(*(0.5, 1.5) if weight.any() else (-0.5, 0.5))
            elif name.endswith("A_log"):  # As they start, most heads forget within a token, which hides a wrong state.
                weight.uniform_(-6, -1)
            elif name.endswith(("bias", "conv1d.weight")):
                weight.normal_(0, 0.5)
    model.save_pretrained(folder)
    return folder


def write_moe(folder, **changes):
    experts = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "norm_topk_prob": True}
    return write_model(folder, "qwen3_moe", **{"tie_word_embeddings": False} | experts | changes)


def write_qwen3_5(folder, kind="qwen3_5", chat_template="qwen3_5_nothink", tower=(), **changes):
    """As published, with a vision tower, unless `kind` ends in _text. It has two periods of three layers."""
    shape = {
        "num_hidden_layers": 6,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e3, "mrope_section": [1, 1, 0]},
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
    }
    if "moe" in kind:
        shape |= {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
        shape |= {"shared_expert_intermediate_size": 40, "tie_word_embeddings": False}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision = None if kind.endswith("_text") else vision | {"patch_size": 2, "num_position_embeddings": 4} | dict(tower)
    return write_model(folder, kind, chat_template, vision=vision, **shape | changes)


FAMILIES = {
    "llama": functools.partial(write_model, kind="llama"),
    "mistral": functools.partial(write_model, kind="mistral", sliding_window=None),
    "qwen2": functools.partial(write_model, kind="qwen2"),
    "qwen3": write_model,
    "qwen3_moe": write_moe,
    "smollm3": functools.partial(write_model, kind="smollm3", no_rope_layer_interval=2, pad_token_id=None),
    **{
        kind: functools.partial(write_qwen3_5, kind=kind)
        for kind in ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
    },
}


def torch_model(folder):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def torch_gradients(model, architecture):
    """By our names, and stacked as ours are. In memory, transformers fuses the experts' matrices."""
    found = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    for name in [name for name in found if name.endswith("experts.gate_up_proj")]:
        prefix = name.removesuffix("gate_up_proj")
        matrices = (*np.split(found.pop(name), 2, axis=1), found.pop(prefix + "down_proj"))
        for kind, stacked in zip(("gate", "up", "down"), matrices, strict=True):
            found |= {f"{prefix}{expert}.{kind}_proj.weight": part for expert, part in enumerate(stacked)}
    gradients = {}
    for name, (path, _, shape, layers) in weight_table(architecture).items():
        if path:
            places = ((layers[at[0]], *at[1:]) if at else () for at in np.ndindex(shape[: path.count("{}")]))
            gradients[name] = np.reshape([found.pop(path.format(*at)) for at in places], shape)
    assert not found
    return gradients


def assert_gradients_match(ours, expected):
    assert ours.keys() == expected.keys()
    errors = {
        (name, layer): np.linalg.norm(a - b) / np.linalg.norm(b)
        for name, found in jax.device_get(ours).items()
        for layer, (a, b) in enumerate(
            zip(found, expected[name], strict=True) if found.ndim > 2 else [(found, expected[name])]
        )
    }
    print(f"worst relative error of a tensor: {max(errors.values()):.1e}")
    assert all(error < 1e-4 for error in errors.values()), errors


def torch_logits(folder, ids, first_position=0):
    import torch

    with torch.no_grad():
        positions = torch.arange(len(ids))[None] + first_position
        return torch_model(folder)(torch.tensor([list(ids)]), position_ids=positions).logits[0].numpy()


def torch_logprobs(folder, prompt, sampled, temperature=1.0):
    logits = torch_logits(folder, [*prompt, *sampled])[len(prompt) - 1 : -1, :VALID_IDS]
    return np.asarray(jax.nn.log_softmax(logits / temperature))[np.arange(len(sampled)), list(sampled)]


def mesh_for(folder, data=1, fsdp=1, tensor=1, expert=1, sequence=1):
    devices = jax.devices()[: data * fsdp * tensor * expert * sequence]
    return make_mesh(MeshSettings(data, fsdp, tensor, expert, sequence), read_architecture(folder), devices)


def our_logits(folder, ids, **axes):
    a, mesh = read_architecture(folder), mesh_for(folder, **axes)
    padded = [*ids, *[0] * (-len(ids) % CHUNK if a.recurrence else 0)]

    @jax.jit
    def forward(decoder, tokens):
        def attend(q, k, v):
            return tree_attention(q, k, v, jnp.full_like(tokens, len(padded)), mesh), None

        def recur(signals, filters):
            parents = jnp.arange(len(padded) // CHUNK)[None] - 1
            return tree_recurrence(signals, filters, parents, a.recurrence.key_width, mesh), None

        around = Surroundings(mesh, rope_table(jnp.arange(len(padded))[None], a), attend, recur)
        hidden, _ = decoder(tokens, around, jnp.float32)
        return policy_logits(hidden[0], decoder.head, 1.0, len(decoder.head))

    return np.asarray(forward(load_decoder(folder, mesh), jnp.array([padded])))[: len(ids)]
