"""For the launch scripts: what to start beside `hs-jax train`, which takes the same arguments. Imports no JAX."""

import argparse
import sys
from collections.abc import Sequence

from hs_jax.acting.chat.budget import longest_sequence
from hs_jax.acting.sglang.sizing import chips_to_launch, context_length_for
from hs_jax.cli.main import split_overrides
from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.models import read_context_tokens, text_config
from hs_jax.core.files.text import read_json, user_path
from hs_jax.core.settings import Settings
from hs_jax.jobs.launching.config import launch_settings
from hs_jax.jobs.setup.models import locate_model


def share_of(settings: Settings, workdir: str) -> dict[str, object]:
    chips = chips_to_launch(settings)
    share: dict[str, object] = {"chips": chips, "tensor": settings.sglang.tensor}
    return share | (_for_servers(settings, workdir) if chips else {})


def wants_ray(settings: Settings, overrides: Sequence[str]) -> bool:
    """Only beside servers: with the embedded engine, sampling is on one host too. An empty override opts out."""
    chosen = settings.rollout.ray or "rollout.ray" in overrides
    return bool(settings.sglang.chips or settings.sglang.servers) and not chosen


def _for_servers(settings: Settings, workdir: str) -> dict[str, object]:
    model = locate_model(settings.model)
    if model.workdir:
        raise UserError(
            f"SGLang cannot start from the workdir {model.path}. Run `hs-jax export {model.path} OUT`, and set "
            "model.path to OUT."
        )
    config = read_json(model.folder / "config.json")
    if config.get("model_type") in ("qwen3_5_text", "qwen3_5_moe_text"):
        raise UserError(
            f"model.path: SGLang reads Qwen3.5 only as published, with its vision tower, which {model.path} lacks. "
            "Use such a model, or the embedded engine: --config.sglang.chips=0."
        )
    has_experts = any(map(text_config(config).get, ("num_experts", "num_local_experts")))
    exports = settings.sglang.exports or ("" if is_url(workdir) else f"{workdir}/exports")
    return {
        "model": model.folder if model.path == "nano" or user_path(model.path).is_dir() else model.path,
        "dtype": "bfloat16" if settings.model.dtype == "auto" else settings.model.dtype,
        "context": context_length_for(longest_sequence(settings.rollout, read_context_tokens(model.folder))),
        "exports": user_path(exports) if exports and not is_url(exports) else exports,
        "routes": "1" * (settings.train.replay_routes and has_experts),
    }


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--config")
    parser.add_argument("--change", action="store_true")
    parser.add_argument("--workdir", required=True)
    try:
        words, overrides = split_overrides(argv)
        arguments = parser.parse_args(words)
        with launch_settings("train", arguments.config, overrides, arguments.workdir) as (settings, workdir):
            share = share_of(settings, workdir)
    except UserError as error:
        print(f"hs-jax: {error}", file=sys.stderr)
        return 2
    for key, value in (share | {"wants_ray": "1" * wants_ray(settings, list(overrides))}).items():
        print(f"share.{key}={value}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
