"""Stand-ins for PyTorch SGLang ("torch") and for SGLang-JAX under our launcher ("jax"), quirks and faults included.

`StandIn` serves any engine in this process. `ServerProcess` is one that can be killed, which loads exports for real
and samples with the embedded engine; its kind "real" is SGLang-JAX itself.
"""

import asyncio
import base64
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import numpy as np
from aiohttp import web

from hs_jax.acting.sglang.gateway import serve_routes
from hs_jax.core.protocols import Sample, SampleRequest
from tests.support.offline import check_offline
from tests.support.processes import wait_until

KINDS = ["torch", "jax"]
REAL_PYTHON = "HS_JAX_SGLANG_JAX_PYTHON"
ROOT = Path(__file__).parents[2]
_SAMPLING_KEYS = {
    *("max_new_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias"),
    *("stop_token_ids", "no_stop_trim", "skip_special_tokens", "sampling_seed"),
}


class StandIn:
    """An engine takes updates if it has `load(folder)`, and scores prompts if it has `score(ids)`. For a server
    started `with_routes`, it needs `routes(ids)`.

    Each of `faults` changes one reply to /generate: it is given the reply's JSON to edit, or returns a response.
    """

    def __init__(self, engine, kind, *, port=0, token="", context=1 << 20, spare_ids=(), with_routes=False):
        self.engine, self.kind, self.port, self.context, self.spare_ids = engine, kind, port, context, spare_ids
        self.version, self.healthy, self.faults = "default", True, []
        self.info = {"enable_return_routed_experts": with_routes}
        self.has_admin_key = True  # Only PyTorch SGLang can lack one.
        self.paths, self.requests, self.aborted = [], [], []
        self._token, self._running, self._unpaused, self._busy = token, {}, asyncio.Event(), False
        self._unpaused.set()
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self.url = self._stack.enter_context(
            serve_routes([web.route("*", "/{name}", self._handle)], "127.0.0.1", self.port, self._token)
        )
        self.port = int(self.url.rpartition(":")[2])
        return self

    def __exit__(self, *exception):
        self._stack.close()

    async def _handle(self, http):
        name = http.match_info["name"]
        if not (handler := getattr(self, f"_on_{name}", None)):
            return web.json_response({"detail": "Not Found"}, status=404)
        self.paths.append(name)
        if not self.has_admin_key and name in ("pause_generation", "update_weights_from_disk", "continue_generation"):
            return _error(403, "Forbidden")
        if http.method == "POST" and not http.can_read_body:
            return _error(400, "Field required")
        answer = await handler(await http.json() if http.can_read_body else None)
        return answer if isinstance(answer, web.Response) else web.json_response(answer)

    async def _on_health(self, body):
        return await self._on_health_generate(body) if self.kind == "torch" else web.Response()

    async def _on_health_generate(self, body):
        return web.Response(status=200 if self.healthy and self._unpaused.is_set() else 503)

    async def _on_model_info(self, body):
        return {"weight_version": self.version}

    async def _on_server_info(self, body):
        return {"max_req_input_len": self.context - 6, **self.info}

    async def _on_pause_generation(self, body):
        self._unpaused.clear()
        self._busy = self.kind == "jax"  # Its last batch outlives the pause.
        await self._on_abort_request({"abort_all": True})

    async def _on_continue_generation(self, body):
        self._unpaused.set()

    async def _on_abort_request(self, body):
        self.aborted.append(body.get("rid"))
        for rid, task in self._running.items():
            if body.get("abort_all") or rid == body["rid"]:
                task.cancel()

    async def _on_flush_cache(self, body):
        busy, self._busy = self._busy or any(not task.done() for task in self._running.values()), False
        if not busy and hasattr(self.engine, "flush"):
            self.engine.flush()
        return web.Response(text="Cache flushed.\n", status=400 if busy else 200)

    async def _on_update_weights_from_disk(self, body):
        folder = Path(body["model_path"])
        try:
            if self.kind == "jax":
                (folder / "committed.json").stat()
            if hasattr(self.engine, "load"):
                await asyncio.to_thread(self.engine.load, folder)
        except Exception as error:
            return web.json_response({"success": False, "message": str(error)}, status=400)
        self.version = body["weight_version"]
        return {"success": True, "message": ""}

    async def _on_generate(self, body):
        await self._unpaused.wait()
        prompt, sampling, scores = tuple(body["input_ids"]), body["sampling_params"], "logprob_start_len" in body
        if unknown := sampling.keys() - _SAMPLING_KEYS:
            return web.json_response({"error": f"unknown {unknown}"}, status=400 if self.kind == "torch" else 500)
        if len(prompt) + sampling["max_new_tokens"] >= self.context:
            return _error(400, "Requested token count exceeds the model's maximum context length")
        records, wants_routes = self.info.get("enable_return_routed_experts"), body.get("return_routed_experts")
        if wants_routes and not records and self.kind == "jax":
            return _error(500, "Without our launcher, the scheduler would have crashed")
        stops, group = frozenset(sampling.get("stop_token_ids", ())), body.get("routing_key", "")
        limit, seed = sampling["max_new_tokens"], sampling.get("sampling_seed", 0)
        request = SampleRequest(prompt, limit, stops, sampling["temperature"], seed, group)
        meta = {"id": body["rid"], "weight_version": self.version}
        if scores:
            found = await asyncio.to_thread(getattr(self.engine, "score", lambda ids: [0.0] * (len(ids) - 1)), prompt)
            rows = [[p, token, None] for p, token in zip([None, *found], prompt, strict=True)]
            return {"meta_info": meta | {"input_token_logprobs": rows}}

        self.requests.append(request)
        task = self._running[body["rid"]] = asyncio.create_task(self.engine.generate(request))
        await asyncio.wait([task])  # A client that only hangs up leaves it running, as it does for a while in SGLang.
        del self._running[body["rid"]]
        if task.cancelled():
            partial = {"output_ids": []} if self.kind == "torch" else {}
            return partial | {"meta_info": meta | {"finish_reason": {"type": "abort", "message": "Aborted"}}}
        reply = self._reply(task.result(), request, sampling, meta)
        if wants_routes and records:  # Without our launcher, SGLang-JAX sends the rows from the first on.
            first = body.get("routed_experts_start_len", 0) if self.kind == "torch" else 0
            routes = self.engine.routes((prompt + task.result().ids)[:-1])[first:]
            reply["meta_info"]["routed_experts"] = as_sent(routes)
        changed = self.faults.pop(0)(reply) if self.faults else None
        return changed if isinstance(changed, web.Response) else reply

    def _reply(self, sample, request, sampling, meta):
        ids = list(sample.ids)
        if self.kind == "torch":  # It samples from the whole head, unless it is told not to.
            ids[:1] = [i for i in self.spare_ids if sampling.get("logit_bias", {}).get(str(i), 0) > -1e4][:1] or ids[:1]
        rows = [
            [p, token, None if self.kind == "torch" else "text"] for p, token in zip(sample.logprobs, ids, strict=True)
        ]
        stopped = ids[-1] in request.stop_ids and (self.kind == "torch" or len(ids) < request.max_new_tokens)
        if self.kind == "jax":
            rows = [row for sent in range(50, len(rows), 50) for row in rows[:sent]] + rows
            if stopped and not (sampling.get("no_stop_trim") and sampling.get("skip_special_tokens") is False):
                ids.pop()
        finish = {"type": "stop", "matched": sample.ids[-1]} if stopped else {"type": "length", "length": len(ids)}
        return {"output_ids": ids, "meta_info": meta | {"finish_reason": finish, "output_token_logprobs": rows}}


def as_sent(routes):
    return base64.b64encode(np.asarray(routes, np.int32).tobytes()).decode()


def _error(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


class Toy:
    """Its weights are one number, minus which is every log-probability. It has a prefix cache, and can be held up."""

    def __init__(self):
        self.weights, self.cache, self.running, self.go = 0.0, {}, 0, threading.Event()
        self.go.set()

    @staticmethod
    def save(weights, folder):
        (folder / "weights").write_text(str(weights))

    def load(self, folder):
        self.weights = float((folder / "weights").read_text())

    def flush(self):
        self.cache.clear()

    def score(self, ids):
        return [-self.weights] * (len(ids) - 1)

    @staticmethod
    def routes(ids):
        """Two of eight experts, in each of three layers."""
        return (np.array(ids)[:, None, None] + np.arange(3)[:, None] + [0, 3]) % 8

    async def generate(self, request):
        """Repeats the prompt, up to a stop token."""
        self.running += 1
        try:
            logprobs = [-self.cache.setdefault(request.prompt, self.weights)]
            while not self.go.is_set():
                await asyncio.sleep(0.002)
            ids = (request.prompt * request.max_new_tokens)[: request.max_new_tokens]
            ids = ids[: next((at + 1 for at, token in enumerate(ids) if token in request.stop_ids), None)]
            return Sample(ids, (*logprobs, *[-self.weights] * (len(ids) - 1)), 0)
        finally:
            self.running -= 1


class Embedded:
    """The embedded engine, over whichever folder was loaded last."""

    def __init__(self, folder, context):
        import jax.numpy as jnp

        from hs_jax.acting.chat.template import load_template
        from hs_jax.core.settings import EngineSettings
        from hs_jax.learning.model.architecture import read_architecture
        from hs_jax.learning.sampler.engine import JaxEngine

        architecture, valid_ids = read_architecture(folder), load_template(folder).vocabulary_size
        limits = {"dtype": jnp.dtype("float32"), "valid_ids": valid_ids, "max_tokens": context}
        self._engine = JaxEngine(architecture, EngineSettings(max_batch=2), **limits)
        self._architecture, self.close = architecture, self._engine.close
        self.generate, self.spare_ids = self._engine.generate, range(valid_ids, architecture.vocabulary)
        self.load(folder)

    def load(self, folder):
        import jax

        from hs_jax.learning.model.huggingface import load_decoder
        from tests.support.models import mesh_for, our_logits

        decoder = load_decoder(folder, mesh_for(folder))
        assert decoder.architecture == self._architecture, "it holds another model"
        self._engine.publish(decoder, 0)
        self._logprobs = lambda ids: jax.nn.log_softmax(our_logits(folder, ids)).tolist()

    def score(self, ids):
        return [row[token] for row, token in zip(self._logprobs(ids), ids[1:], strict=False)]


class ServerProcess:
    """`start` again after `kill` gives a server at the same URL, with the initial weights.

    `flags` and `devices` are for a real one.
    """

    def __init__(self, model, kind="jax", *, token="", context=4200, flags=(), devices=1):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.token, self._devices = f"http://127.0.0.1:{port}", token, devices
        self._command = [sys.executable, "-m", "tests.support.sglang", str(model), kind, str(port), str(context)]
        if kind == "real":
            check_offline()
            self._command = [
                *(os.environ[REAL_PYTHON], "-m", "tests.support.aligned_sglang", f"--model-path={model}"),
                *(f"--port={port}", f"--context-length={context}", f"--max-total-tokens={4 * context}"),
                *("--device=cpu", "--dtype=float32", "--attention-backend=native", "--page-size=1"),
                *("--max-running-requests=4", "--precompile-bs-paddings=4", "--disable-precompile"),
                *(
                    "--chunked-prefill-size=512",
                    "--precompile-token-paddings=512",
                    "--log-level=warning",
                ),
                *flags,
            ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        environment = os.environ | {"HS_JAX_TOKEN": self.token, "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
        if self._devices > 1:
            environment["JAX_NUM_CPU_DEVICES"] = str(self._devices)
        self.process = subprocess.Popen(self._command, cwd=ROOT, env=environment)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def version(self):
        """None while it is not up."""
        assert self.process.poll() is None, "the server has ended"
        request = urllib.request.Request(f"{self.url}/model_info", headers={"Authorization": f"Bearer {self.token}"})
        with (
            contextlib.suppress(OSError),
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer,
        ):
            return json.load(answer)["weight_version"]
        return None

    def wait_until_up(self):
        wait_until(self.version, seconds=600)
        return self


if __name__ == "__main__":
    model, kind, port, context = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    engine = Embedded(model, context)
    with StandIn(
        engine, kind, port=port, token=os.environ["HS_JAX_TOKEN"], context=context, spare_ids=engine.spare_ids
    ):
        threading.Event().wait()
