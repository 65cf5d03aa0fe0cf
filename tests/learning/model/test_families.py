"""Every family against transformers, on random weights that it saved."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from hs_jax.core.errors import UserError
from hs_jax.core.files.models import copy_description, declared_stop_ids, read_context_tokens
from hs_jax.learning.model import families, huggingface
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import keep_carried, load_decoder, save_model
from tests.support.models import FAMILIES, mesh_for, our_logits, torch_logits, write_qwen3_5

IDS = np.random.default_rng(0).integers(1000, size=250).tolist()
QUICK = ("qwen2", "qwen3_5")


def edit_text_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    inner = config.get("text_config", config)
    inner |= changes
    for key in (key for key, value in changes.items() if value is None):
        del inner[key]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tensors_in(folder):
    return {key: x for file in folder.glob("model*.safetensors") for key, x in load_file(file).items()}


def test_every_family_is_tested():
    assert {*FAMILIES, "idefics3"} == families.FAMILIES.keys()  # That one is in tests/learning/vision.


@pytest.mark.parametrize("kind", [k if k in QUICK else pytest.param(k, marks=pytest.mark.ci) for k in FAMILIES])
def test_logits_match_transformers_before_and_after_export(tmp_path, kind):
    source, out = FAMILIES[kind](tmp_path / "source"), tmp_path / "out"
    expected = torch_logits(source, IDS)
    print(f"largest error of a logit: {(error := np.abs(our_logits(source, IDS) - expected).max()):.1e}")
    assert error < 1e-4
    save_model(load_decoder(source, mesh_for(source, 1, 4, 2)).named_weights(), source, out)
    assert np.abs(torch_logits(out, IDS) - expected).max() < 1e-5


@pytest.mark.ci
def test_a_recurrent_layer_stays_exact_where_a_token_repeats_and_nothing_is_forgotten(tmp_path):
    """Equal keys, all written in full, make the matrix that a chunk inverts as awkward as it can be."""
    tensors = tensors_in(write_qwen3_5(tmp_path))
    for key, tensor in tensors.items():
        tensors[key] = np.full_like(tensor, -20) if key.endswith("A_log") else tensor * (1 + 9 * ("in_proj_b" in key))
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    ids = [7] * 150 + IDS[:40]
    assert np.abs(our_logits(tmp_path, ids) - torch_logits(tmp_path, ids)).max() < 1e-3


@pytest.mark.ci
def test_an_export_has_the_published_layout_and_all_that_is_not_trained(tmp_path, monkeypatch):
    source, kept, out = write_qwen3_5(tmp_path / "source", "qwen3_5_moe"), tmp_path / "kept", tmp_path / "out"
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    published = {key: tensor.numpy() for key, tensor in model.state_dict().items()}  # Its experts are stacked.
    published["mtp.fc.weight"] = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)
    assert {
        "model.language_model.layers.4.mlp.experts.gate_up_proj",
        "model.visual.pos_embed.weight",
    } < published.keys()
    save_file(published, source / "model.safetensors", {"format": "pt"})
    (source / "preprocessor_config.json").write_text("{}")
    weights = load_decoder(source, mesh_for(source, expert=2, tensor=2)).named_weights()

    copy_description(source, kept)
    keep_carried(source, kept)
    (source / "model.safetensors").unlink()
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 200_000)
    save_model(weights, kept, out)
    exported = tensors_in(out)
    assert {key: x.dtype for key, x in exported.items()} == {key: x.dtype for key, x in published.items()}
    assert all(np.array_equal(exported[key], x) for key, x in published.items())
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in published.values())
    assert (out / "preprocessor_config.json").exists() and not (out / "carried.safetensors").exists()


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """The config of a family, with changes."""
    written = {}

    def describe(kind, **changes):
        if kind not in written:
            written[kind] = FAMILIES[kind](tmp_path_factory.mktemp(kind))
        copy_description(written[kind], folder := tmp_path_factory.mktemp("changed"))
        return edit_text_config(folder, **changes)

    return describe


def test_the_nested_config_gives_the_context_and_the_stop_token(described):
    (folder := described("qwen3_5", eos_token_id=5)).joinpath("generation_config.json").unlink()
    assert (read_context_tokens(folder), declared_stop_ids(folder)) == (8192, [5])


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1, "layer_types": None},
            "use_sliding_window",
        ),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ("mistral", {"sliding_window": 4096}, "sliding_window"),
        ("mistral", {"sliding_window": None}, "sliding_window"),  # Left out, it is 4,096.
        ("smollm3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("smollm3", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"attention_bias": True}, "attention_bias"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 4 + ["full_attention"] * 2}, "layer_types"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 6}, "layer_types"),
        ("qwen3_5", {"layer_types": None}, "layer_types"),  # Six layers are no whole periods of four.
        ("qwen3_5", {"linear_num_value_heads": 6}, "linear_num_value_heads"),
        ("qwen3_5", {"linear_key_head_dim": None}, "linear_key_head_dim"),
        ("qwen3_5", {"linear_num_key_heads": "4"}, "wrong type"),
        ("qwen3_5", {"linear_key_head_dim": 8.5}, "key_width"),
        ("qwen3_5", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(described, kind, changes, named):
    with pytest.raises(UserError, match=named):
        read_architecture(described(kind, **changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"partial_rotary_factor": None, "rope_parameters": {"rope_theta": 1e4}},
        {"partial_rotary_factor": 0.5, "rope_parameters": {"rope_theta": 1e4}},
        {"partial_rotary_factor": 0.5, "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 1.0}},
        {"partial_rotary_factor": None, "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}},
        {"layer_types": None, "full_attention_interval": 2},
    ],
)
def test_keys_that_are_left_out_or_stand_twice_mean_what_they_do_to_transformers(described, changes):
    folder = described("qwen3_5", **changes)
    ours, theirs = read_architecture(folder), transformers.AutoConfig.from_pretrained(folder).text_config
    assert ours.rotated_share == theirs.rope_parameters["partial_rotary_factor"]
    assert list(ours.attention_layers) == [n for n, kind in enumerate(theirs.layer_types) if kind == "full_attention"]
