"""The rollout benchmark against llama.cpp's server, with a slot for each episode and its prompt cache on.

The weights are float32. The KV cache stays at its default of float16, which is faster there.
"""

import asyncio
import itertools
import json
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import aiohttp

from peers.cases import UnavailableError
from peers.duel import Setup
from peers.rollout import GROUP_SIZE, GROUPS, LONGEST, Record, make_scripts, play

_SLOTS = GROUPS * GROUP_SIZE


def llama_cpp(setup: Setup) -> Iterator[list[Record]]:
    if not (program := shutil.which("llama-server")) or setup.platform == "tpu":
        raise UnavailableError("llama-server is not on the PATH, or this is a TPU.")
    model, socket = _write_gguf(setup), setup.scratch / "llama.sock"
    command = [program, "--model", model, "--host", socket, "--offline", "--parallel", _SLOTS]
    command += ["--ctx-size", _SLOTS * LONGEST, "--gpu-layers", 0 if setup.platform == "cpu" else 999]
    with (
        (setup.scratch / "llama.log").open("w") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as server,
    ):
        try:
            for round_number in itertools.count():
                yield asyncio.run(_round(setup, round_number, socket, server))
        finally:
            server.terminate()


async def _round(setup: Setup, round_number: int, socket: Path, server: subprocess.Popen) -> list[Record]:
    # No sampler but the temperature. Probabilities cost a sort, so only the checked round asks for them.
    sampling = {
        "samplers": ["temperature"],
        "temperature": 1.0,
        "ignore_eos": True,
        "return_tokens": True,
        "n_probs": int(round_number == 0),
    }
    timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(
        "http://localhost", connector=aiohttp.UnixConnector(str(socket)), timeout=timeout
    ) as http:

        async def generate(prompt: list[int], count: int, episode: int) -> tuple[Sequence[int], Sequence[float]]:
            request = {"prompt": prompt, "n_predict": count, "seed": episode, "id_slot": episode, **sampling}
            async with http.post("/completion", json=request, raise_for_status=True) as response:
                reply = await response.json()
            return reply["tokens"], [entry["logprob"] for entry in reply.get("completion_probabilities", ())]

        while not await _is_ready(http):
            if server.poll() is not None:
                raise RuntimeError((setup.scratch / "llama.log").read_text()[-2000:])
            time.sleep(0.2)
        return await play(make_scripts(setup, round_number), generate)


async def _is_ready(http: aiohttp.ClientSession) -> bool:
    try:
        async with http.get("/health") as response:
            return response.ok
    except aiohttp.ClientError:
        return False


def _write_gguf(setup: Setup) -> Path:
    """With made-up token texts, since only ids go in and out."""
    try:
        import gguf
    except ImportError as error:
        raise UnavailableError("The gguf package is not installed.") from error
    import safetensors.numpy

    config, path = json.loads((setup.model / "config.json").read_text()), setup.scratch / "model.gguf"
    if config["model_type"] != "qwen3":
        raise UnavailableError("Only a Qwen3 model is converted.")
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_theta") or config["rope_parameters"]["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([f"t{number}" for number in range(config["vocab_size"])])
    writer.add_token_merges(["t 1"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for file in sorted(setup.model.glob("*.safetensors")):
        for name, tensor in safetensors.numpy.load_file(file).items():
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
