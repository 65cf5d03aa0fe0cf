"""SGLang-JAX, with what training needs: new weights from disk, and their version in every reply.

    python sglang_jax_server.py --model-path MODEL --port 30000 [any flag of sgl_jax.launch_server]

It also adds authentication, and mends a race that corrupts samples.

Run it with SGLang-JAX's own Python; it needs nothing of hs_jax. It reaches into private names, so install the commit
that it was tested with: cddbf6f1cc33cbdd453bd8f36ff7051cf46ca176 of github.com/sgl-project/sglang-jax.
"""

import asyncio
import copy
import dataclasses
import hmac
import ipaddress
import json
import os
import secrets
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from fastapi.responses import JSONResponse
from flax import nnx
from sgl_jax.srt.entrypoints import http_server
from sgl_jax.srt.hf_transformers_utils import get_config, get_tokenizer
from sgl_jax.srt.layers.attention.native_backend import NativeAttention
from sgl_jax.srt.layers.routed_experts_capturer import get_global_experts_capturer
from sgl_jax.srt.layers.sampler import Sampler
from sgl_jax.srt.managers import scheduler_output_processor_mixin, tokenizer_manager
from sgl_jax.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput
from sgl_jax.srt.managers.schedule_batch import ScheduleBatch
from sgl_jax.srt.mem_cache.memory_pool import HybridLinearKVPool
from sgl_jax.srt.server_args import ServerArgs
from transformers import TOKENIZER_MAPPING, AutoTokenizer, PreTrainedTokenizerFast

COMMIT_MARKER = "committed.json"
VISIBLE_SECONDS = 10  # A shared folder may show another machine's files late.


@dataclasses.dataclass
class Update:
    model_path: str
    weight_version: str = "default"


class Manager(tokenizer_manager.TokenizerManager):
    weight_version = "default"

    async def generate_request(self, request: Any, http: Any = None) -> AsyncIterator[dict]:
        """Upstream drops `routed_experts_start_len`, and crashes if asked for routes that it does not record."""
        if not self.server_args.enable_return_routed_experts:
            request.return_routed_experts = False
        elif getattr(request, "return_routed_experts", False) and http:
            request.routes_from = (await http.json()).get("routed_experts_start_len", 0)
            if not isinstance(request.routes_from, int) or request.routes_from < 0:
                raise ValueError("routed_experts_start_len must be a whole number, 0 or more.")
        async for reply in super().generate_request(request, http):
            yield reply

    async def _tokenize_one_request(self, request: Any) -> Any:
        """A batch crashes, or mixes up its rows, if its requests differ in which log-probabilities they ask for.

        So all get those of their output, even a health check, and one that asks for more waits for those that do not.
        """
        request.return_logprob = True
        tokenized = await super()._tokenize_one_request(request)
        while self.is_pause or any(
            bool(other.obj.return_output_logprob_only) != bool(request.return_output_logprob_only)
            for other in self.rid_to_state.values()
        ):
            await asyncio.sleep(0.01)
        return tokenized

    async def _wait_one_response(self, *arguments: Any) -> AsyncIterator[dict]:
        version = self.weight_version  # An update first ends every request, so this holds for all its tokens.
        async for reply in super()._wait_one_response(*arguments):
            reply["meta_info"]["weight_version"] = version
            yield reply

    def _handle_abort_req(self, aborted: Any) -> None:
        """Upstream never forgets a request that was aborted in the queue, and a pause then waits for it for ever."""
        if aborted.rid in self.rid_to_state:
            super()._handle_abort_req(aborted)
            del self.rid_to_state[aborted.rid]

    def _validate_one_request(self, request: Any, ids: list[int]) -> None:
        if not ids or min(ids) < 0 or max(ids) >= self.model_config.vocab_size:
            raise ValueError(f"A prompt must be one or more ids below {self.model_config.vocab_size}.")
        super()._validate_one_request(request, ids)


def sample_only_tokens(valid_ids: int) -> None:
    """Upstream ignores `logit_bias`, so the head's spare rows are masked here. The softmax is then in float32."""
    sample = Sampler.__call__

    def masked(self: Sampler, output: Any, *arguments: Any, **keywords: Any) -> Any:
        logits = output.next_token_logits.astype(jnp.float32)
        logits += jnp.where(jnp.arange(logits.shape[-1]) < valid_ids, 0, -1e9)
        return sample(self, dataclasses.replace(output, next_token_logits=logits), *arguments, **keywords)

    Sampler.__call__ = masked


def allow_narrow_heads() -> None:
    """The cache pads heads to 128, and the CPU's attention returns the padding too."""
    attend = NativeAttention.__call__

    def cut(self: NativeAttention, q: Any, k: Any, v: Any, layer: Any, *arguments: Any, **keywords: Any) -> Any:
        out, cache = attend(self, q, k, v, layer, *arguments, **keywords)
        return out.reshape(len(out), layer.q_head_num, -1)[..., : layer.head_dim].reshape(len(out), -1), cache

    NativeAttention.__call__ = cut


def allow_recurrent_layers(dtype: str) -> None:
    """Their convolutions' state would be bfloat16 in any model. And the CPU's attention calls a missing method."""
    if dtype in ("float32", "float"):
        os.environ.setdefault("SGLANG_JAX_CONV_STATE_DTYPE", "float32")

    def write(self: HybridLinearKVPool, layer: int, *arguments: Any) -> Any:
        return self.full_kv_pool.set_kv_buffer_legacy(self._to_physical(layer), *arguments)

    HybridLinearKVPool.set_kv_buffer_legacy = write


def keep_batches_apart() -> None:
    """Upstream lists every batch's cache slots in one array, and writes the next list while the device reads this one.

    JAX on a CPU does not copy an array that happens to start on a 64-byte boundary. Requests then attend to each other.
    """
    merge = ScheduleBatch._merge_cache_loc
    ScheduleBatch._merge_cache_loc = lambda *arguments: merge(*arguments).copy()


def rest_when_idle(scheduler: Any) -> None:
    """Its loop would spin, and hold the interpreter's lock against the thread that loads new weights."""
    on_idle = scheduler.on_idle

    def rest() -> None:
        on_idle()
        time.sleep(0.005)

    scheduler.on_idle = rest


def record_routes_by_rank(manager: Manager, scheduler: Any) -> None:
    """Upstream keeps one table of routes by cache slot, but each rank of `--dp-size` numbers its slots from 1.

    It also takes a batch's first rows for its tokens, though each rank's share is padded.
    """
    capturer, ranks = get_global_experts_capturer(), manager.server_args.dp_size
    layers, slots, per_token = capturer.host_buffer.shape
    table = np.zeros((ranks, slots, layers, per_token), np.int16)  # Pages that are never written take no memory.

    def store(topk_ids_cpu: list[np.ndarray | None], model_worker_batch: Any) -> None:
        slot_of_row = model_worker_batch.out_cache_loc
        rows = np.flatnonzero(slot_of_row >= 0)
        places = rows // (len(slot_of_row) // ranks), slot_of_row[rows]
        for layer, chosen in enumerate(topk_ids_cpu):
            table[*places, layer] = -1 if chosen is None else chosen[rows, :per_token]
        capturer.bid = model_worker_batch.bid

    def collect(request: Any) -> None:
        if not (request.return_routed_experts and (state := manager.rid_to_state.get(request.rid))):
            return
        while capturer.bid is None or capturer.bid < request.latest_bid:  # Another thread stores them.
            time.sleep(0.001)
        tokens = slice(getattr(state.obj, "routes_from", 0), request.seqlen - 1)
        its_slots = scheduler.req_to_token_pool.req_to_token[request.req_pool_idx][tokens]
        request.routed_experts = table[request.dp_rank or 0, its_slots].astype(np.int32)

    capturer._sync_fwd_experts_buffer_DtoH, scheduler.maybe_collect_routed_experts = store, collect


def flags_for_recurrent_layers(config: Any, options: ServerArgs) -> list[str]:
    """Upstream's usual prefix cache cannot hold their state, and its usual kernel needs bfloat16 on a TPU."""
    if "linear_attention" not in (getattr(config.get_text_config(), "layer_types", None) or ()):
        return []
    cached = not options.disable_radix_cache
    needed = {
        "--enable-unified-radix-tree": cached,
        "--enable-recurrent-extra-buffer": cached and options.page_size > 1,
        "--gdn-prefill-impl=chunked_jax": options.device != "tpu" or options.dtype not in ("auto", "bfloat16"),
    }
    return [flag for flag, is_needed in needed.items() if is_needed]


def config_in_the_old_form(config: Any) -> dict:
    """Upstream overlooks two keys as transformers 5 writes them, and would use defaults in their place."""
    old = {}
    if rope := getattr(config, "rope_parameters", None):
        old |= {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else rope}
    if experts := getattr(config, "num_local_experts", None):
        old["num_experts"] = experts
    return old


def is_committed(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / COMMIT_MARKER).read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def swap_weights(runner: Any, folder: Path) -> None:
    """The old weights stay until the new ones are whole, so both must fit."""
    config = copy.copy(runner.model_config)
    config.model_path = str(folder)
    model = runner.model_loader.load_model(model_config=config)
    leaves = []
    for (path, new), old in zip(jax.tree.leaves_with_path(nnx.state(model)), runner.model_state_leaves, strict=True):
        missing = isinstance(new, jax.ShapeDtypeStruct)
        if missing and old.size == 0:  # A slot that this model never fills.
            new = old
        elif missing or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ValueError(f"{jax.tree_util.keystr(path)} is missing, or has another shape or type")
        leaves.append(new)
    runner.model, runner.model_state_leaves = model, jax.block_until_ready(leaves)


def add_endpoints(manager: Manager, scheduler: Any) -> None:
    """Under the names that PyTorch SGLang has for them."""
    app, one_at_a_time = http_server.app, asyncio.Lock()

    @app.get("/model_info")
    async def model_info() -> dict:
        return await http_server.get_model_info() | {"weight_version": manager.weight_version}

    @app.get("/server_info")
    async def server_info() -> dict:
        told = {name: getattr(manager.server_args, name) for name in ("dtype", "enable_return_routed_experts")}
        return told | {"max_req_input_len": scheduler.max_req_input_len}

    @app.post("/update_weights_from_disk")
    async def update_weights_from_disk(update: Update) -> JSONResponse:
        folder = Path(update.model_path)
        for _ in range(VISIBLE_SECONDS):
            if await asyncio.to_thread(is_committed, folder):
                break
            await asyncio.sleep(1)
        else:
            return JSONResponse({"success": False, "message": f"{folder} holds no finished export."}, 400)
        async with one_at_a_time:
            was_paused = manager.is_pause
            await manager.pause_generation(PauseGenerationReqInput(mode="abort"))
            try:
                while not (await manager.flush_cache()).success:  # It succeeds only once the scheduler is idle.
                    manager.abort_request(abort_all=True)
                    await asyncio.sleep(0.05)
                await asyncio.to_thread(swap_weights, scheduler.tp_worker.get_model_runner(), folder)
                manager.weight_version = update.weight_version
            except Exception as error:
                return JSONResponse({"success": False, "message": f"Cannot load {folder}: {error!r}"}, 400)
            finally:
                if not was_paused:
                    await manager.continue_generation(ContinueGenerationReqInput())
        return JSONResponse({"success": True, "message": f"Weight version {update.weight_version}."})


def require_token(app: Any, token: str) -> Any:
    async def guarded(scope: dict, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        free = scope["type"] == "lifespan" or scope["path"] == "/health"
        allowed = free or hmac.compare_digest(given, f"Bearer {token}".encode())
        await (app if allowed else JSONResponse({"error": "Unauthorized"}, 401))(scope, receive, send)

    return guarded


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def main() -> None:
    # Upstream gives every server the seed 42, so replicas would sample alike. A later flag overrides this one.
    forced = [f"--random-seed={secrets.randbelow(2**30)}", "--enable-single-process", "--skip-server-warmup"]
    given = ServerArgs.from_cli(flags := [*forced, *sys.argv[1:]])
    config = get_config(given.model_path, trust_remote_code=False)
    options = ServerArgs.from_cli([*flags, *flags_for_recurrent_layers(config, given)])
    token, options.api_key = options.api_key or os.environ.get("HS_JAX_TOKEN", ""), None  # Options are logged.
    if not (token or is_loopback(options.host)):
        sys.exit(f"--host={options.host} is beyond loopback, so it needs a token. Set $HS_JAX_TOKEN.")
    if options.nnodes > 1:
        sys.exit("An update reaches one host only. Start a server on each host, without --nnodes.")
    if token:
        http_server.app.add_middleware(require_token, token=token)

    scheduler_output_processor_mixin.DEFAULT_FORCE_STREAM_INTERVAL = sys.maxsize  # Each interim send repeats rows.
    if type(config) not in TOKENIZER_MAPPING:  # As Qwen3.5's. Upstream looks there if transformers 5 saved the model.
        AutoTokenizer.register(type(config), fast_tokenizer_class=PreTrainedTokenizerFast)
    sample_only_tokens(max(get_tokenizer(options.tokenizer_path).get_vocab().values()) + 1)
    allow_narrow_heads()
    allow_recurrent_layers(options.dtype)
    keep_batches_apart()
    overrides = config_in_the_old_form(config) | json.loads(options.json_model_override_args)
    options.json_model_override_args = json.dumps(overrides)
    sys.modules["sgl_jax.srt.entrypoints.engine"].TokenizerManager = Manager
    start = http_server._launch_subprocesses_or_threads

    def start_and_keep_the_scheduler(**keywords: Any) -> tuple:
        manager, templates, info = start(**keywords)
        scheduler = info["scheduler"]
        for part in (scheduler, scheduler.tp_worker, getattr(scheduler.tp_worker, "worker", scheduler)):
            part.parent_process = psutil.Process()  # A crash signals this one, which was whoever started the server.
        rest_when_idle(scheduler)
        if options.enable_return_routed_experts:
            record_routes_by_rank(manager, scheduler)
        add_endpoints(manager, scheduler)
        return manager, templates, info

    http_server._launch_subprocesses_or_threads = start_and_keep_the_scheduler
    http_server.launch(options)


if __name__ == "__main__":
    main()
