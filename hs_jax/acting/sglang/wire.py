"""SGLang's `/generate`, in the form that both the PyTorch and the JAX server understand."""

import ipaddress
import re
from typing import Annotated, Any, Literal

import pydantic

from hs_jax.core.protocols import Sample, SampleRequest
from hs_jax.core.trajectory.images import ImageSpan, from_base64

_NEVER = -1e9  # JSON has no infinity.


class _Sampling(pydantic.BaseModel):
    max_new_tokens: int = 128
    temperature: float = 1.0
    stop_token_ids: frozenset[int] = frozenset()
    sampling_seed: int = 0


class Generate(pydantic.BaseModel):
    """What a gateway reads of a request."""

    rid: str = ""
    input_ids: tuple[int, ...]
    sampling_params: _Sampling = _Sampling()
    routing_key: str = ""
    routed_experts_start_len: pydantic.NonNegativeInt = 0
    hs_jax_seed: int | None = None
    image_data: list[str] = []
    hs_jax_images: list[tuple[tuple[int, ...], int, int]] = []  # Each one's ids, start and columns.

    def request(self) -> SampleRequest:
        sampling = self.sampling_params
        seed = sampling.sampling_seed if self.hs_jax_seed is None else self.hs_jax_seed
        limits = sampling.max_new_tokens, sampling.stop_token_ids
        routes_from = self.routed_experts_start_len
        prompt, spans = list(self.input_ids), []
        for url, (ids, start, columns) in zip(self.image_data, self.hs_jax_images, strict=True):
            prompt[start : start + 1] = ids
            spans.append(ImageSpan(from_base64(url), start, start + len(ids), columns))
        return SampleRequest(
            tuple(prompt), *limits, sampling.temperature, seed, self.routing_key, routes_from, tuple(spans)
        )


class _Finish(pydantic.BaseModel):
    type: Literal["stop", "length", "abort"]
    message: str | None = None


class Meta(pydantic.BaseModel):
    finish_reason: _Finish
    weight_version: str | None = None
    prompt_tokens: int | None = None
    output_token_logprobs: list[tuple[Annotated[float, pydantic.Field(allow_inf_nan=False)], int, Any]] = []
    routed_experts: str | None = None
    hs_jax_routes: str = ""  # A gateway's, packed as its engine gave them.


class Generated(pydantic.BaseModel):
    """A reply. One that was aborted in the queue has neither ids nor rows."""

    output_ids: tuple[int, ...] = ()
    meta_info: Meta

    def sample(self, request: SampleRequest) -> Sample:
        """Raises `ValueError` unless the reply agrees with itself and with `request`."""
        ids, meta = self.output_ids, self.meta_info
        if not 0 < len(ids) <= request.max_new_tokens:
            raise ValueError(f"it has {len(ids)} ids, for a request of up to {request.max_new_tokens}")
        if request.images and meta.prompt_tokens != len(request.prompt):
            raise ValueError(
                f"it read {meta.prompt_tokens} tokens for a prompt of {len(request.prompt)} with images. It must be "
                "PyTorch SGLang, with the model's own image processor and SGLANG_MM_AVOID_RETOKENIZE on"
            )
        rows = meta.output_token_logprobs[-len(ids) :]  # SGLang-JAX repeats the earlier rows every 50 tokens.
        if tuple(row[1] for row in rows) != ids:
            raise ValueError("its ids differ from those of its log-probabilities")
        step = re.match(r"\d+", meta.weight_version or "")  # A server that was never updated says "default".
        return Sample(ids, tuple(row[0] for row in rows), int(step[0]) if step else 0, meta.hs_jax_routes)


def request_body(request: SampleRequest, rid: str, banned: range, with_routes: bool) -> dict[str, Any]:
    sampling = {
        "max_new_tokens": request.max_new_tokens,
        "temperature": request.temperature,
        "top_p": 1.0,
        "top_k": -1,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "stop_token_ids": sorted(request.stop_ids),
        "no_stop_trim": True,  # Without this and the next, SGLang-JAX drops the stop token.
        "skip_special_tokens": False,
        "sampling_seed": request.seed % 2**31,
    }
    return {
        "rid": rid,
        **_prompt_fields(request),
        "sampling_params": sampling | ({"logit_bias": dict.fromkeys(map(str, banned), _NEVER)} if banned else {}),
        "return_logprob": True,
        "return_text_in_logprobs": False,
        "routing_key": request.group,
        "return_routed_experts": with_routes,
        "routed_experts_start_len": request.routes_from,
        "hs_jax_seed": request.seed,  # All its bits, for a gateway. SGLang ignores keys that it does not know.
    }


def has_stray_placeholder(request: SampleRequest) -> bool:
    prompt, spans = request.prompt, request.images
    in_images = sum(prompt[span.start : span.stop].count(prompt[span.start]) for span in spans)
    return bool(spans) and prompt.count(prompt[spans[0].start]) > in_images


def _prompt_fields(request: SampleRequest) -> dict[str, Any]:
    """SGLang wants one placeholder for each image, and repeats it itself."""
    prompt, spans = list(request.prompt), request.images
    for span in reversed(spans):
        del prompt[span.start + 1 : span.stop]
    images = {
        "image_data": [span.image.url for span in spans],
        "hs_jax_images": [(request.prompt[span.start : span.stop], span.start, span.columns) for span in spans],
    }
    return {"input_ids": prompt} | (images if spans else {})


def reply_body(sample: Sample, request: SampleRequest) -> dict[str, Any]:
    ids = list(map(int, sample.ids))
    stopped = bool(ids) and ids[-1] in request.stop_ids
    meta = {
        "finish_reason": {"type": "stop", "matched": ids[-1]} if stopped else {"type": "length", "length": len(ids)},
        "prompt_tokens": len(request.prompt),
        "weight_version": str(sample.weight_version),
        "output_token_logprobs": [[float(p), token, None] for p, token in zip(sample.logprobs, ids, strict=True)],
        "hs_jax_routes": sample.routes,
    }
    return {"output_ids": ids, "meta_info": meta}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
