"""The model that an evaluation or a server samples from: local weights, or an endpoint."""

import asyncio
import contextlib
import os
import re
import shlex
from collections.abc import Collection, Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from hs_jax.acting.chat.endpoint import OpenAIEndpoint
from hs_jax.acting.tasks.forms import FORMATS, GENERATED
from hs_jax.core.config import changed, flatten
from hs_jax.core.effects import Effect
from hs_jax.core.errors import ContextOverflowError, EngineError, UserError
from hs_jax.core.protocols import Engine, ReplyRequest, TextEngine
from hs_jax.core.settings import Settings, keys_with, split_list
from hs_jax.core.terminal import say, warn
from hs_jax.core.trajectory.messages import Message, ToolSpec
from hs_jax.jobs.setup.credentials import refuse_credentials
from hs_jax.jobs.setup.models import Model, locate_model, with_tool_syntax
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.workdir.reader import StoredRun
from hs_jax.workdir.writer import Workdir

_CODE_KEYS = (
    *("harnesses.components", "harnesses.space", "harnesses.wording", "tools.extra", "tools.search", "rollout.chat"),
    *("sandbox.plugin", "sandbox.runtime", "sandbox.image", "engine.plugin", "tasks.user", "tasks.grader"),
    *("schedule.plugin", "sft.data", "sft.tools"),
)
_FOLDER_KEYS = ("eval.tasks", "harnesses.wording", "tools.search")  # Here a bare word can be a path.
_PATH = re.compile(rf"((?:^|,\s*|@(?:grader|tools|user)=)(?:(?:{'|'.join(filter(None, FORMATS))}):)?)([^,:@]+)")
_BUILT_IN = {"harnesses.wording": "terse", "tasks.grader": "reply_hash", "tasks.user": "judge"}


def locate_policy(settings: Settings, workdir: StoredRun | None = None) -> tuple[Settings, Model | None]:
    """The model is None for an endpoint."""
    refuse_credentials(settings)
    if settings.endpoint.url:
        if not settings.endpoint.model:
            raise UserError("--endpoint needs --endpoint-model, the name under which it serves the model.")
        return settings, None
    model = with_tool_syntax(locate_model(settings.model), settings.model, workdir)
    read_architecture(model.folder)  # It refuses what the decoder does not implement.
    # The step is recorded, so that a resume is refused by name if the training run has moved on meanwhile.
    return changed(settings, {"model.step": model.step}), model


def open_engine(
    settings: Settings, model: Model | None, workdir: Workdir
) -> contextlib.AbstractContextManager[Engine | TextEngine]:
    return _local_engine(settings, model, workdir) if model else contextlib.nullcontext(_endpoint(settings))


def acting_config_of(path: str, given: Container[str] = (), also: Collection[str] = ()) -> dict[str, Any]:
    """If `path` is a training workdir, the keys that decided how its episodes ran and `also`, but for those `given`.

    The workdir may be somebody else's, so it cannot give a model the network or this machine's files.
    """
    workdir = StoredRun.at(path)
    stored = flatten(workdir.read_record().config) if workdir else {}
    inherited = set(keys_with(Effect.EPISODES)).difference(keys_with(Effect.CLUSTER)).union(also)
    acting = {key: value for key, value in stored.items() if key in inherited and key not in given}
    if workdir and (directory := workdir.read_record().directory) and Path(directory) != Path.cwd():
        acting |= {key: _starting_at(directory, key, value) for key, value in acting.items() if names_code(key, value)}
    access = {key: acting.pop(key, "") for key in keys_with(Effect.ACCESS)}
    if flags := as_flags({key: value for key, value in access.items() if value}):
        warn(f"{path} was trained with access that is not taken over. To grant it here, add {flags}")
    if grader := acting.get("tasks.grader"):
        say(f"Grading with {grader}, as {path} did. For the tasks' own graders, add --config.tasks.grader=")
    announce_code(path, acting)
    return acting


def _starting_at(directory: str, key: str, value: str) -> str:
    """A run's relative paths start where it was started. The current folder may hold other files of those names."""

    def absolute(match: re.Match[str]) -> str:
        lead, path = match.groups()
        is_a_name = path in GENERATED or not (key in _FOLDER_KEYS or re.search("[./]", path))
        return match[0] if is_a_name or not os.path.exists(found := Path(directory, path)) else f"{lead}{found}"  # noqa: PTH110

    return _PATH.sub(absolute, value)


def began_without_grader(workdir: str) -> bool:
    """Such an evaluation resumes with the tasks' own graders. Earlier releases never took over a run's."""
    run = StoredRun.at(workdir)
    return bool(run and run.has_progress() and not flatten(run.read_record().config).get("tasks.grader"))


def as_flags(values: Mapping[str, Any]) -> str:
    return shlex.join(f"--config.{key}={value}" for key, value in values.items())


def announce_code(path: str, taken_over: Mapping[str, Any]) -> None:
    if code := [f"  {key}={value}" for key, value in taken_over.items() if names_code(key, value)]:
        lead = f"{path} names plugins and files, which are used here with your rights. With --config they are not:"
        warn("\n".join([lead, *code]))


def names_code(key: str, value: Any) -> bool:
    """Or other files of the user's."""
    if key in ("harnesses.train", "harnesses.heldout"):
        return ":" in str(value) or ".toml" in str(value).lower()
    if key in ("tasks.train", "eval.tasks"):
        return not all(re.fullmatch(rf"({'|'.join(GENERATED)}):[\w:=-]+", spec) for spec in split_list(str(value)))
    return key in _CODE_KEYS and bool(value) and value != _BUILT_IN.get(key)


@contextlib.contextmanager
def _local_engine(settings: Settings, model: Model, workdir: Workdir) -> Iterator[Engine | TextEngine]:
    from hs_jax.jobs.setup.compile_cache import use_compile_cache  # An audit of an endpoint needs no JAX.
    from hs_jax.jobs.setup.loading import load_on_host, make_engine
    from hs_jax.learning.model.decoder import compute_dtype

    use_compile_cache(workdir)
    with contextlib.closing(make_engine(settings, model, workdir)) as engine:
        engine.publish(load_on_host(model, compute_dtype(settings.model.dtype)), model.step)
        yield engine


def _endpoint(settings: Settings) -> TextEngine:
    """One small request first, so that a wrong key, name or limit is one error and not thousands."""
    tool = ToolSpec("wait", "Do nothing.", {"type": "object", "properties": {}})
    limits = settings.rollout
    request = ReplyRequest((Message("user", "Say OK."),), (tool,), limits.max_new_tokens, limits.temperature, 0)
    endpoint = OpenAIEndpoint(settings.endpoint)
    try:
        asyncio.run(endpoint.greet(request))
    except ContextOverflowError as error:
        raise UserError(f"{error}\nLower --config.rollout.max_new_tokens.") from error
    except EngineError as error:
        advice = f"Check --endpoint, --endpoint-model and the key in ${settings.endpoint.key_variable}."
        fields = """To change a field of the request, or take it out: --config.endpoint.body='{"NAME": null}'"""
        raise UserError(f"{error}\n{advice}\n{fields}") from error
    return endpoint
