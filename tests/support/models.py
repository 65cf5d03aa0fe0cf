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
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.model.ops import policy_logits
from hs_jax.learning.model.sharding import make_mesh
from hs_jax.learning.model.weights import weight_table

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


def write_model(folder, kind="qwen3", chat_template="qwen3_instruct_2507", seed=0, **changes):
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
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **shape | changes))
    with torch.no_grad():  # Norms start at 1, which would hide two of them swapped.
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return folder


def write_moe(folder, **changes):
    experts = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "norm_topk_prob": True}
    return write_model(folder, "qwen3_moe", **{"tie_word_embeddings": False} | experts | changes)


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
    gradients = {
        name: np.reshape([found.pop(path.format(*at)) for at in np.ndindex(shape[: path.count("{}")])], shape)
        for name, (path, _, shape) in weight_table(architecture).items()
        if path
    }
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
    mesh = mesh_for(folder, **axes)

    @jax.jit
    def forward(decoder, tokens):
        def attend(q, k, v):
            return tree_attention(q, k, v, jnp.full_like(tokens, len(ids)), mesh), None

        hidden = decoder(tokens, jnp.arange(len(ids))[None], attend, mesh=mesh, dtype=jnp.float32)
        return policy_logits(hidden[0], decoder.head, 1.0, len(decoder.head))

    return np.asarray(forward(load_decoder(folder, mesh), jnp.array([list(ids)])))
