"""A folder that transformers loads gives its logits, or is refused by name."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hs_jax.core.errors import UserError
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import load_decoder, save_model
from tests.support.models import mesh_for, our_logits, torch_logits, torch_model, write_model, write_moe

IDS = list(range(3, 900, 14))
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def configure(folder, changes, without=()):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - set(without)}))


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def doubled(folder):
    model = torch_model(folder)
    model.model.norm.weight.data *= 2
    return model


def with_a_stale_index(folder):
    model = doubled(folder)
    torch_model(folder).save_pretrained(folder, max_shard_size="50KB")
    index = (folder / "model.safetensors.index.json").read_text()
    model.save_pretrained(folder)
    (folder / "model.safetensors.index.json").write_text(index)


def with_shards_too(folder):
    doubled(folder).save_pretrained(folder, max_shard_size="50KB")


def under_another_name(folder):
    doubled(folder).save_pretrained(folder / "other")
    configure(folder, {"transformers_weights": "other/model.safetensors"})


def without_a_head(folder):
    torch_model(folder).model.save_pretrained(folder)


def with_only_the_head(folder):
    rewrite(folder, lambda tensors: {HEAD if name == EMBEDDING else name: x for name, x in tensors.items()})


def in_float16(folder):
    torch_model(folder).half().save_pretrained(folder)


@pytest.mark.parametrize(
    "save", [with_a_stale_index, with_shards_too, under_another_name, without_a_head, with_only_the_head, in_float16]
)
def test_any_layout_gives_the_weights_that_transformers_reads_and_exports_them(folder, tmp_path, capsys, save):
    save(folder)
    save_model(load_decoder(folder, mesh_for(folder)).named_weights(), folder, tmp_path / "out")
    np.testing.assert_array_equal(torch_logits(tmp_path / "out", IDS), torch_logits(folder, IDS))
    assert ("shards are not read" in capsys.readouterr().err) == (save is with_shards_too)


@pytest.mark.ci
def test_fused_experts_give_transformers_logits_on_any_mesh(tmp_path):
    torch_model(write_moe(tmp_path)).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    for axes in ({}, {"expert": 2, "tensor": 2, "fsdp": 2}):
        assert np.abs(our_logits(tmp_path, IDS, **axes) - torch_logits(tmp_path, IDS)).max() < 1e-4


def test_another_trainers_value_head_is_left_out_aloud(folder, capsys):
    rewrite(folder, lambda tensors: tensors | {"v_head.summary.weight": np.ones((1, 32), np.float32)})
    load_decoder(folder, mesh_for(folder))
    assert "v_head.summary.weight" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: rewrite(f, lambda x: x | {HEAD: 2 * x[EMBEDDING]}), "set tie_word_embeddings to false"),
        (lambda f: rewrite(f, lambda x: x | {EMBEDDING: x[EMBEDDING].astype(np.int8)}), "Quantised"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "save_pretrained"),
        (lambda f: (f / "model.safetensors").rename(f / "model.safetensors.index.json").write_text("{}"), "weight_map"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "PEFT adapter"),
        (lambda f: configure(f, {"transformers_weights": "../a.safetensors"}), "a file of that folder"),
    ],
)
def test_weights_that_cannot_be_read_as_transformers_would_are_refused(folder, spoil, message):
    spoil(folder)
    with pytest.raises(UserError, match=message):
        load_decoder(folder, mesh_for(folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"is_causal": None}, "is_causal"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"use_sliding_window": True, "sliding_window": 8, "layer_types": None, "max_window_layers": 1}, "window"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ({"rope_parameters": LLAMA3 | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": LLAMA3}, "rope_theta": 1e4}, "type of layer"),
        ({"rope_scaling": {"rope_type": "default"}}, "rope_theta"),
    ],
)
def test_a_key_that_changes_what_transformers_computes_is_never_ignored(folder, changes, message):
    configure(folder, changes)
    with pytest.raises(UserError, match=message):
        read_architecture(folder)


@pytest.mark.ci
@pytest.mark.parametrize(
    ("kind", "changes", "without"),
    [
        ("qwen3", {"is_causal": True, "hidden_act": "swish"}, ["rms_norm_eps"]),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8}, ["layer_types"]),
        ("llama", {"sliding_window": 8}, []),
        ("llama", {"rope_scaling": {"rope_type": "default"}, "rope_theta": 100.0}, []),
        ("llama", {"rope_parameters": LLAMA3 | {ORIGINAL: 4096}, ORIGINAL: 16}, []),
        ("llama", {"rope_parameters": LLAMA3}, []),
    ],
)
def test_a_config_is_read_as_transformers_reads_it(tmp_path, kind, changes, without):
    configure(write_model(tmp_path, kind), changes, without)
    assert np.abs(our_logits(tmp_path, IDS) - torch_logits(tmp_path, IDS)).max() < 1e-4
