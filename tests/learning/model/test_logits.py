import json

import numpy as np
import pytest

from hs_jax.core.errors import UserError
from hs_jax.learning.model import huggingface
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import load_decoder, save_model
from tests.support.models import mesh_for, our_logits, torch_logits, write_model, write_moe

IDS = np.random.default_rng(0).integers(1000, size=4096).tolist()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 1024,
}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))


@pytest.mark.parametrize("kind", ["qwen3", "llama"])
@pytest.mark.parametrize("tied", [True, False])
def test_logits_match_transformers_before_and_after_export(tmp_path, kind, tied):
    source = write_model(tmp_path / "source", kind, tie_word_embeddings=tied)
    ours = our_logits(source, IDS[:256])
    assert np.abs(ours - torch_logits(source, IDS[:256])).max() < 1e-4
    save_model(load_decoder(source, mesh_for(source, 1, 4, 2)).named_weights(), source, tmp_path / "out")
    assert np.abs(ours - torch_logits(tmp_path / "out", IDS[:256])).max() < 1e-4


@pytest.mark.parametrize("renormalise", [True, False])
def test_logits_with_experts_match_transformers_before_and_after_export(tmp_path, renormalise):
    source = write_moe(tmp_path / "source", norm_topk_prob=renormalise)
    edit_config(source, num_local_experts=None, num_experts=8)  # As the published models have it.
    expected = torch_logits(source, IDS[:256])
    for axes in ({}, {"expert": 4, "tensor": 2}):
        assert np.abs(our_logits(source, IDS[:256], **axes) - expected).max() < 1e-4
    save_model(load_decoder(source, mesh_for(source, 1, 2, 2, 2)).named_weights(), source, tmp_path / "out")
    np.testing.assert_array_equal(torch_logits(tmp_path / "out", IDS[:256]), expected)


@pytest.mark.ci
def test_smollm2_matches_transformers_before_and_after_export(smollm2, tmp_path):
    import transformers

    text = "The harbour master counted 17 boats, then wrote `ls -la /tmp` in her notebook. " * 8
    ids = transformers.AutoTokenizer.from_pretrained(smollm2).encode(text)[:128]
    ours = our_logits(smollm2, ids)
    assert np.abs(ours - torch_logits(smollm2, ids)).max() < 1e-3
    save_model(load_decoder(smollm2, mesh_for(smollm2)).named_weights(), smollm2, tmp_path)
    assert np.abs(ours - torch_logits(tmp_path, ids)).max() < 1e-3


@pytest.mark.parametrize(("kind", "changes"), [("qwen3", {}), ("llama", {"rope_parameters": LLAMA3_ROPE})])
@pytest.mark.ci
def test_logits_match_at_position_4000(tmp_path, kind, changes):
    write_model(tmp_path, kind, **changes)
    expected = torch_logits(tmp_path, IDS)[4000]
    assert np.abs(our_logits(tmp_path, IDS)[4000] - expected).max() < 1e-4
    edit_config(tmp_path, rope_parameters=None, rope_theta=1e6)
    assert np.abs(our_logits(tmp_path, IDS)[4000] - expected).max() > 1e-3, "the comparison sees a wrong base"


def test_the_rope_base_may_stand_flat(tmp_path):
    edit_config(write_model(tmp_path), rope_parameters=None, rope_theta=1e7)
    assert read_architecture(tmp_path).rope_theta == 1e7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": None}, "rope_theta"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"attention_bias": True}, "attention_bias"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
        ({"num_hidden_layers": 1}, "no place for"),
        ({"intermediate_size": 64}, "has shape"),
    ],
)
def test_what_the_decoder_cannot_compute_is_refused(tmp_path, changes, message):
    edit_config(write_model(tmp_path), **changes)
    with pytest.raises(UserError, match=message):
        load_decoder(tmp_path, mesh_for(tmp_path))


def test_a_large_export_is_split_into_files_that_both_sides_read(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 50_000)
    save_model(load_decoder(tiny_model, mesh_for(tiny_model)).named_weights(), tiny_model, tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    np.testing.assert_array_equal(torch_logits(tmp_path, IDS[:32]), torch_logits(tiny_model, IDS[:32]))
    np.testing.assert_array_equal(our_logits(tmp_path, IDS[:32]), our_logits(tiny_model, IDS[:32]))


def test_weights_are_spread_over_the_mesh(tiny_model):
    weights = load_decoder(tiny_model, mesh_for(tiny_model, 1, 4, 2)).named_weights()
    for name in ("query", "down", "embedding"):
        assert weights[name].addressable_shards[0].data.size == weights[name].size // 8
