"""An episode as one ATIF document.

Invariant: the steps before a reply, back to the last `context_management` boundary, are exactly its request. Each
reply stands once without `is_copied_context`. The main agent's are the document's steps. Summaries, sub-agents and
replies that the agent discarded are embedded trajectories.
"""

import dataclasses
import importlib.metadata
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pydantic_core

from hs_jax.core.files.text import parse_json
from hs_jax.core.trajectory.atif.schema import MINOR_VERSION, OURS
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.image_store import IMAGES
from hs_jax.core.trajectory.images import Image
from hs_jax.core.trajectory.messages import Message, ToolCall, ToolSpec, parts_of
from hs_jax.core.trajectory.store import EPISODE
from hs_jax.core.trajectory.tree import Call, conversation, path_to, token_ids, tools_of

Json = dict[str, Any]

_VERSION = importlib.metadata.version("hs-jax")
_NOTES = {
    "main": "The main agent's replies.",
    "summary": "A summary of the main agent's context.",
    "subagent": "A sub-agent's replies.",
    "dead": "No delegation: the agent discarded these replies, and went on without them.",
}


def atif_text(episode: Episode, model: str = "") -> str:
    """Strict JSON, which has neither NaN nor half a surrogate pair. Raises `ValueError` past 200 levels."""
    return pydantic_core.to_json(parse_json(json.dumps(_document(episode, model))), inf_nan_mode="strings").decode()


class _Steps:
    """Those of one trajectory."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.steps: list[Json] = []
        self.indices: list[int] = []
        self._calls = calls

    def goes_on_with(self, call: Call) -> bool:
        return self.indices[-1:] == [call.parent]

    def add_call(self, index: int) -> None:
        calls, call = self._calls, self._calls[index]
        if self.goes_on_with(call):
            self.add_messages(call.messages)
        else:
            earlier = [message for one in calls[:index] for message in one.messages]
            self.add_messages(conversation(calls, index)[:-1], earlier)
        self.steps.append(_step(call.reply.message) | _about_reply(calls, index))
        self.indices.append(index)

    def add_messages(self, messages: Iterable[Message], earlier: Sequence[Message] = ()) -> None:
        for message in messages:
            if message.role == "tool":
                self._add_result(message)
            else:
                copied = message.role == "assistant" or message in earlier
                self.steps.append(_step(message) | ({"is_copied_context": True} if copied else {}))

    def remark(self, text: str, marks: Json | None = None, **extra: Any) -> None:
        self.steps.append({"source": "system", "message": text, "extra": {OURS: {"unsent": True} | (marks or {})}})
        self.steps[-1]["extra"] |= extra

    def refer_to(self, names: Sequence[str]) -> None:
        if names:
            self._results().append({"subagent_trajectory_ref": [{"trajectory_id": name} for name in names]})

    def trajectory(self, agent: Json) -> Json:
        tools = _tools(tools_of(self._calls, self.indices[0])) if self.indices else []
        return {
            "schema_version": f"ATIF-v1.{MINOR_VERSION}",
            "agent": agent | ({"tool_definitions": tools} if tools else {}),
            "steps": [{"step_id": number} | step for number, step in enumerate(self.steps, start=1)],
        }

    def _add_result(self, message: Message) -> None:
        results, named = self._results(), message.tool_call_id
        is_known = any(call["tool_call_id"] == named for call in self.steps[-1].get("tool_calls", ()))
        source: Json = {"source_call_id": named} if is_known else {"extra": {OURS: {"tool_call_id": named}}}
        results.append(source | {"content": _content(message)})

    def _results(self) -> list[Json]:
        if not self.steps:
            self.remark("The conversation opens with these results.")
        return self.steps[-1].setdefault("observation", {"results": []})["results"]


def _document(episode: Episode, model: str) -> Json:
    main, others = _trajectories(episode)
    agent = {"name": episode.harness, "version": f"hs-jax {_VERSION}"} | ({"model_name": model} if model else {})
    embedded = [
        {"trajectory_id": name, "notes": _NOTES[name.partition("-")[0]]} | steps.trajectory(agent)
        for name, steps in others.items()
    ]
    rest = EPISODE.dump(dataclasses.replace(episode, calls=()))
    extra = {key: rest.pop(key) for key in ("task", "harness", "status")} | {"reward": episode.reward, OURS: rest}
    return main.trajectory(agent) | ({"subagent_trajectories": embedded} if embedded else {}) | {"extra": extra}


def _trajectories(episode: Episode) -> tuple[_Steps, dict[str, _Steps]]:
    """The main agent's steps, and the others by the id of their trajectory."""
    calls, main, others = episode.calls, _Steps(episode.calls), dict[str, _Steps]()
    outcomes, unseen, summaries = _outcomes(episode.messages), list[Message](), list[str]()
    for index, call in enumerate(calls):
        if (kind := "dead" if call.dead else call.role) == "main":
            if main.indices and not main.goes_on_with(call):
                main.add_messages(unseen)
                change = {"type": "compaction" if summaries else "rewrite", "boundary": "replace"}
                tools = {"tools": _tools(tools_of(calls, index))}
                main.remark("The steps that follow replace the context.", tools, context_management=change)
            main.refer_to(summaries)
            main.add_call(index)
            unseen, summaries = next(iter(outcomes[_key(call.reply.message)]), []), []
            del outcomes[_key(call.reply.message)][:1]
            continue
        same = (name for name, steps in others.items() if name.startswith(kind) and steps.goes_on_with(call))
        if (name := next(same, f"{kind}-{index}")) not in others:
            others[name] = _Steps(calls)
            summaries += [name] * (kind == "summary")
            main.refer_to([name] * (kind == "subagent"))
        others[name].add_call(index)
    main.add_messages(unseen if calls else episode.messages)
    main.refer_to(summaries)
    if not main.steps:  # ATIF needs one.
        main.remark("The main agent gave no reply.")
    return main, others


def _outcomes(transcript: Sequence[Message]) -> dict[str, list[list[Message]]]:
    """The results of each reply's calls. Where a context ends, no later request holds them."""
    found: dict[str, list[list[Message]]] = defaultdict(list)
    results: list[Message] = []
    for message in transcript:
        if message.role == "assistant":
            found[_key(message)].append(results := [])
        elif message.role == "tool":
            results.append(message)
    return found


def _key(reply: Message) -> str:
    return repr([(call.id, call.name) for call in reply.tool_calls])


def _step(message: Message) -> Json:
    if message.role != "assistant":
        return {"source": message.role, "message": _content(message)}
    more = {"reasoning_content": message.reasoning, "tool_calls": list(map(_tool_call, message.tool_calls))}
    return {"source": "agent", "message": message.content} | {key: value for key, value in more.items() if value}


def _content(message: Message) -> str | list[Json]:
    def part(one: str | Image) -> Json:
        if isinstance(one, str):
            return {"type": "text", "text": one}
        return {"type": "image", "source": {"media_type": one.media_type, "path": f"{IMAGES}/{one.name}"}}

    return list(map(part, parts_of(message))) if message.images else message.content


def _tool_call(call: ToolCall) -> Json:
    marks: Json = {} if isinstance(call.arguments, dict) else {"arguments": call.arguments}
    if call.canonical_name is not None:
        marks |= {"canonical_name": call.canonical_name, "canonical_arguments": call.canonical_arguments}
    written = {"tool_call_id": call.id, "function_name": call.name, "arguments": call.named_arguments}
    return written | ({"extra": {OURS: marks}} if marks else {})


def _about_reply(calls: Sequence[Call], index: int) -> Json:
    call, reply = calls[index], calls[index].reply
    marks = {"call": index} | {key: getattr(call, key) for key in ("parent", "follows", "role", "dead")}
    marks |= {key: getattr(reply, key) for key in ("truncated", "unparsed_calls", "in_thought")}
    counts = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.reply_tokens}
    metrics: Json = {key: count for key, count in counts.items() if count}
    if call.tokens and all(calls[step].tokens for step in path_to(calls, index)):
        metrics |= {
            "prompt_token_ids": [*token_ids(calls, call.parent), *call.tokens.context],
            "completion_token_ids": call.tokens.sampled,
            "logprobs": call.tokens.logprobs,
            "extra": {"weight_version": call.tokens.weight_version},
        }
    return {"llm_call_count": 1, "extra": {OURS: marks}} | ({"metrics": metrics} if metrics else {})


def _tools(tools: Sequence[ToolSpec]) -> list[Json]:
    return [{"type": "function", "function": dataclasses.asdict(tool)} for tool in tools]
