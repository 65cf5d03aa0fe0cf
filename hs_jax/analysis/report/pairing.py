"""Which evaluations a report compares, and whether they measure the same thing."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from hs_jax.analysis.report.runs import Evaluation, Run
from hs_jax.core.config import DEFAULTS
from hs_jax.core.effects import Effect
from hs_jax.core.settings import keys_with, split_list
from hs_jax.workdir.layout import SOURCE, TOOL_SYNTAX, task_digests

_TASKS = "eval.tasks"
_SCORING = ("tasks.grader", "tasks.score_formula", "judge.model")
_OTHER_INPUTS = ("model.path", "tasks.train", "sft.", _TASKS)  # Fingerprints that say nothing of how episodes ran.


class Pair(NamedTuple):
    evaluation: Evaluation
    reference: Evaluation
    notes: Sequence[str] = ()  # What a reader must know to read the difference.
    left_out: frozenset[str] = frozenset()  # Tasks that are the same only in name.


class Unpaired(NamedTuple):
    run: Run
    other: Run
    reason: str


def pairings(runs: Sequence[Run]) -> Iterator[Pair | Unpaired]:
    """Each run's end against its start, against the run that it comes from, and against the first."""
    evaluated = [run for run in runs if run.evaluations]
    for run in evaluated:
        if len(run.ends) == 2:
            start, end = run.ends
            parents = [parent for parent in runs if run.comes_from(parent) and not start.step]
            notes = [f"Its step 0 is the step that it came from: {_origin(run, parent)}." for parent in parents]
            yield Pair(end, start, [*notes, *_partial(start, end)])
    for run in evaluated:
        for other in evaluated:
            if run.comes_from(other):
                yield from _against_its_parent(run, other)
            elif other is evaluated[0] and run is not other and not other.comes_from(run):
                yield _against_another(run, other)


def _origin(run: Run, parent: Run) -> str:
    return f"{parent.name}, step {run.origin_step}" if run.origin_step else f"a checkpoint of {parent.name}"


def _against_its_parent(run: Run, parent: Run) -> Iterator[Pair | Unpaired]:
    """A branch's own step 0 stands for the step that it came from. Here it meets its parent after equal training."""
    theirs, origin = {one.step: one for one in parent.evaluations}, run.origin_step
    if not run.is_training:
        yield _checked(run, run.evaluations[-1], parent, theirs.get(origin, parent.evaluations[0]))
    elif origin and (level := [one for one in run.evaluations if one.step and origin + one.step in theirs]):
        note = f"Both have trained for {level[-1].step} step(s) since {_origin(run, parent)}."
        yield _checked(run, level[-1], parent, theirs[origin + level[-1].step], note)
    elif origin != parent.steps_done:
        reason = "No evaluation of each is known to follow the same amount of training, so go by its own step 0."
        yield Unpaired(run, parent, reason)


def _against_another(run: Run, other: Run) -> Pair | Unpaired:
    """Their results, or while either is short of its result, the last step at which both were evaluated."""
    ours, theirs = ({one.step: one for one in side.evaluations if one.step} for side in (run, other))
    both_train = run.is_training and other.is_training
    if both_train and not (run.is_scored_at_its_end and other.is_scored_at_its_end) and ours.keys() & theirs.keys():
        step = max(ours.keys() & theirs.keys())
        return _checked(run, ours[step], other, theirs[step], f"Step {step} is the last at which both were evaluated.")
    for side in (run, other):
        if side.is_training and side.steps_done and not side.evaluations[-1].step:
            return Unpaired(run, other, f"{side.name} has been evaluated only before its training.")
    mine, reference = run.evaluations[-1], other.evaluations[-1]
    uneven = both_train and mine.step != reference.step
    return _checked(run, mine, other, reference, *["They have trained for different numbers of steps."] * uneven)


def _checked(run: Run, evaluation: Evaluation, other: Run, reference: Evaluation, *notes: str) -> Pair | Unpaired:
    """Another rule for scoring makes a difference meaningless. Another setting may be what is being tried."""
    is_known = not (run.imported or other.imported)
    if is_known and (rules := list(_other_scoring(run, other))):
        return Unpaired(run, other, f"They are scored differently ({'; '.join(rules)}).")
    ours, theirs = (task_digests(_TASKS, side.record.fingerprints) for side in (run, other))
    shared = evaluation.rewards.keys() & reference.rewards.keys()
    edited = frozenset(task for task, _ in shared if task in ours and task in theirs and ours[task] != theirs[task])
    if not (paired := sum(task not in edited for task, _ in shared)):
        reason = "Their tasks are the same only in name." if edited else "They share no task under the same harness."
        return Unpaired(run, other, reason)
    settings = "; ".join(_other_settings(run, other)) if is_known else ""
    whole = max(len(evaluation.rewards), len(reference.rewards))
    caveats = {
        "ATIF records neither graders nor limits, so these may differ.": not is_known,
        f"NOT like for like: the settings differ ({settings}).": settings,
        f"{len(edited):,} task(s) are left out, as they are the same only in name.": edited,
        "The two task sets are not the same, and an older run does not record which tasks differ.": (
            not (ours and theirs) and _TASKS in _other_inputs(run, other)
        ),
        f"It rests on the {paired:,} pairs of task and harness that both have scores for, of {whole:,}.": paired
        < whole,
    }
    said = [*notes, *(text for text, holds in caveats.items() if holds), *_partial(evaluation, reference)]
    return Pair(evaluation, reference, said, edited)


def _partial(*evaluations: Evaluation) -> list[str]:
    return [f"The evaluation of {one.name} has not finished." for one in evaluations if not one.is_finished]


def _other_scoring(run: Run, other: Run) -> Iterator[str]:
    """A file may be named from two folders, so only its own name counts here."""
    ours, theirs = _scoring(run), _scoring(other)
    shared = [key for key in ours if key in theirs]
    if any(key not in _SCORING for key in shared):  # Each set's grader is known, whichever way it was named.
        shared.remove("tasks.grader")
    keys = [key for key in shared if PurePath(ours[key]).name != PurePath(theirs[key]).name]
    said = {(ours[key], theirs[key]): key for key in reversed(keys)}  # Each pair of graders once.
    for (mine, its), key in said.items():
        yield f"{key}: {mine or 'not set'} against {its or 'not set'}"


def _scoring(run: Run) -> dict[str, str]:
    config = DEFAULTS | run.config
    rules = {key: str(config[key]) for key in _SCORING if key != "judge.model" or key in run.record.fingerprints}
    for spec in split_list(config[_TASKS]):
        own = re.search(r"@grader=([^@]+)", spec)
        key = f"the grader of {PurePath(spec.partition('@')[0]).name}"
        while key in rules:  # Many files are called test.
            key += " (another)"
        rules[key] = own[1] if own else rules["tasks.grader"]
    return rules


def _other_settings(run: Run, other: Run) -> Iterator[str]:
    ours, theirs = DEFAULTS | run.config, DEFAULTS | other.config
    ignored = keys_with(Effect.FREE_ON_RESUME | Effect.TRAINING)
    keys = [key for key in dict.fromkeys([*keys_with(Effect.EPISODES), *_SCORING]) if key not in ignored]
    differing = [key for key in keys if ours[key] != theirs[key] and key != "tasks.grader"]
    yield from (f"{key}: {ours[key]!r} against {theirs[key]!r}" for key in differing)
    inputs = (key for key in _other_inputs(run, other) if key not in differing and not key.startswith(_OTHER_INPUTS))
    yield from (f"{key} was edited" if key.startswith(SOURCE) else f"what {key} names" for key in inputs)


def _other_inputs(run: Run, other: Run) -> list[str]:
    own, theirs = ({TOOL_SYNTAX: "hermes", **one.record.fingerprints} for one in (run, other))  # See `used_hermes`.
    ours = {key: digest for key, digest in own.items() if not key.endswith(" in tasks.train")}
    return [key for key, digest in ours.items() if theirs.get(key, digest) != digest]
