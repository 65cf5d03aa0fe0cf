"""Keeps the fallback tool prompt in a study that began with it, before hs-jax could read its model's own calls."""

from dataclasses import replace

from hs_jax.acting.chat.syntax.hermes import HERMES
from hs_jax.core.config import changed, flatten
from hs_jax.jobs.setup.models import locate_model, with_tool_syntax
from hs_jax.jobs.study.plan import Run, Stage
from hs_jax.jobs.study.protocol import Study
from hs_jax.jobs.study.results import TEACHER, protocols_so_far
from hs_jax.workdir.layout import TOOL_SYNTAX
from hs_jax.workdir.reader import StoredRun


def in_the_studys_syntax(stage: Stage, run: Run, study: Study, root: str) -> Stage:
    """Only a model from outside needs this. One that the study trained brings its syntax along."""
    settings, workdir = stage.settings, StoredRun(stage.workdir)
    if settings.model.tool_syntax != "auto" or stage.teacher or settings.endpoint.url:
        return stage
    if workdir.has_progress():
        chosen = flatten(workdir.read_record().config).get(TOOL_SYNTAX, "auto")
    elif settings.model.path == run.origin.path and _began_in_hermes(study, root, settings.model.path):
        model = with_tool_syntax(locate_model(settings.model), settings.model)
        chosen = "auto" if model.template(settings.model).dialect.syntax is HERMES else "hermes"
    else:
        return stage
    return replace(stage, settings=changed(settings, {TOOL_SYNTAX: chosen}))


def _began_in_hermes(study: Study, root: str, model: str) -> bool:
    return any(
        values.get("model.path") == model and TOOL_SYNTAX not in values
        for values in protocols_so_far(study, root)
        if not (values.get(TEACHER) or values.get("endpoint.url"))
    )
