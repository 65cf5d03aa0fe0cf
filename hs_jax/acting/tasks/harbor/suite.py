"""Loads a folder of Harbor tasks. Nothing is built or started here."""

import codecs
import contextlib
import dataclasses
import functools
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hs_jax.acting.sandbox.images import tree_digest
from hs_jax.acting.sandbox.spec import IMAGE_WORKSPACE, Machine, Recipe
from hs_jax.acting.tasks import needs
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.files import read_tree
from hs_jax.acting.tasks.harbor.config import Step, TaskConfig, read_config
from hs_jax.acting.tasks.harbor.trial import HarborTask, Script, Stage, Trial
from hs_jax.acting.tasks.harbor.variables import HostVariables
from hs_jax.acting.tasks.suite import OWN_CLOCK, TaskSuite
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import is_stray, read_text
from hs_jax.core.protocols import File, FollowUp
from hs_jax.core.settings import Settings, TaskSettings
from hs_jax.core.terminal import warn

CONFIG = "task.toml"
_DEPTH = 3  # Harbor keeps a download under ORGANISATION/NAME/DIGEST.
_CANARY = re.compile(r"(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|$))*(?:[ \t]*\n)*", re.IGNORECASE)
_SCRIPTS = ("test.sh", "solve.sh", "setup.sh")
_SKILLS = "\n\nSkills are in {}. Each is a folder, whose SKILL.md says how to use it."


@dataclasses.dataclass(frozen=True)
class _Described:
    """What is slow to find out about a task, and so is kept."""

    config: TaskConfig
    image: Recipe
    digest: str


class HarborSuite(TaskSuite):
    needs_extras = False
    has_own_images = True

    def __init__(self, path: Path, settings: TaskSettings) -> None:
        root = path.parent if path.name == CONFIG else path
        found, named = list(_task_folders(root, _DEPTH)), root.resolve()
        self.name, self._settings = (named.parent if found == [root] else named).name, settings
        sizes = Counter(folder.relative_to(root).parts[:1] for folder in found)
        if len(sizes) > 1 and (splits := [str(root / name) for (name,), size in sizes.items() if size > 1]):
            # Not opened together: that would quietly train on the evaluation split.
            raise UserError(f"{root} holds splits, not tasks. Name one or more of them: {','.join(splits)}")
        self._folders = {named.name if folder == root else str(folder.relative_to(root)): folder for folder in found}
        others = () if found == [root] else sorted(root.glob("[!.]*/instruction.md"))
        self.unread = [path.parent for path in others if not path.with_name(CONFIG).is_file()]
        self._describe = functools.cache(self._read)
        self._told: set[str] = set()

    @staticmethod
    def is_at(path: Path) -> bool:
        found = [path.parent] if path.name == CONFIG else _task_folders(path, _DEPTH)
        return any((folder / part).exists() for folder in found for part in ("instruction.md", "steps", "tests"))

    def ids(self) -> Sequence[str]:
        return list(self._folders)

    def inputs(self) -> Iterable[Path]:
        return self._folders.values()

    def load(self, task_id: str, backstage: Backstage) -> HarborTask:
        folder, described = self._folders[task_id], self._describe(task_id)
        config, image, host = described.config, described.image, HostVariables(self._settings.variables)
        environment = config.environment
        machine = Machine(
            image,
            environment.cpus or 0.0,
            environment.memory_mb or environment.memory or 0,
            environment.storage_mb or environment.storage or 0,
            environment.network == "public",
            host.fill_in(environment.env),
        )
        refused = config.unsupported()
        if (folder / "environment/docker-compose.yaml").exists():
            refused.insert(0, "several containers (docker-compose.yaml)")
        steps: list[Step | None] = [*config.steps] or [None]
        stages = [] if refused else [self._stage(folder, config, step, host) for step in steps]
        has_inputs = not refused and not (folder / "environment/Dockerfile").exists()
        inputs = read_tree(folder / "environment", "") if has_inputs else []
        trial = Trial(machine, stages, inputs, environment.healthcheck, config.multi_step_reward_strategy, host.lacking)
        wanted = [f"{' and '.join(refused)}, which hs_jax does not support"] if refused else []
        wanted = wanted or [f"the variable {name} (set it, and add it to tasks.variables)" for name in host.lacking]
        return HarborTask(
            task_id,
            stages[0].prompt if stages else "",
            trial,
            trial=trial,
            workspace=environment.workdir or IMAGE_WORKSPACE,
            solution=tuple(stages[0].solution.files) if stages and all(s.solution.files for s in stages) else (),
            metadata={**config.metadata, "digest": described.digest},
            follow_ups=tuple(FollowUp(stage.prompt, new_conversation=True) for stage in stages[1:]),
            needs=(*wanted, *[needs.REGISTRY] * (not image.name)),
            max_seconds=sum(stage.seconds for stage in stages) or math.inf,
        )

    def image_of(self, task_id: str) -> Recipe:
        return self._describe(task_id).image

    def asks_for_network(self, task_id: str) -> bool:
        with contextlib.suppress(UserError, OSError):  # Told of where it is loaded.
            return self._describe(task_id).config.environment.network == "public"
        return False

    def deviations(self, settings: Settings) -> list[str]:
        found = [OWN_CLOCK, "Of what the agent leaves running, only listening servers last until the tests."]
        found += ["Tests that leave no reward score 0, and so does a step that is not reached."]
        if not settings.sandbox.network and (asking := sum(map(self.asks_for_network, self._folders))):
            found += [f"{asking} task(s) ask for the network, which is closed."]
        if settings.sandbox.kind == "kubernetes":
            found += ["In a pod, the ENTRYPOINT of a task's docker_image does not run."]
        return found

    def _read(self, task_id: str) -> _Described:
        folder = self._folders[task_id]
        config, context = read_config(_own(folder, CONFIG)), _own(folder, "environment")
        for key in set(config.unknown_keys()) - self._told:
            self._told.add(key)
            warn(f"{folder / CONFIG}: {key} is not a key of Harbor 0.25, and is not read in any task.")
        name, seconds = config.environment.docker_image, config.environment.build_timeout_sec
        if not (name or _own(folder, "environment/Dockerfile").is_file() or (context / "docker-compose.yaml").exists()):
            raise UserError(f"{folder} has neither environment/Dockerfile nor a docker_image in its {CONFIG}.")
        built = tree_digest(context)
        image = Recipe(name, seconds=seconds) if name else Recipe("", context.absolute(), built, seconds)
        rest = tree_digest(*(folder / part for part in (CONFIG, "instruction.md", "tests", "steps")))
        return _Described(config, image, built[:16] + rest[:16])

    def _stage(self, folder: Path, config: TaskConfig, step: Step | None, host: HostVariables) -> Stage:
        """A step's own keys and files come before those of its task."""
        own, given = f"steps/{step.name}" if step else ".", step or Step(name="only")
        tests = {file.path: file for part in dict.fromkeys([".", own]) for file in _files(folder, f"{part}/tests")}
        solution = _files(folder, f"{own}/solution") or _files(folder, "solution")
        if "test.sh" not in tests:
            raise UserError(f"{folder / own} has no tests/test.sh.")
        instruction = read_text(_own(folder, f"{own}/instruction.md"))
        if not (prompt := _CANARY.sub("", instruction, count=1)).strip():
            raise UserError(f"{folder / own / 'instruction.md'} holds no instruction.")
        skills, verifier = config.environment.skills_dir, given.verifier
        timed = verifier if "timeout_sec" in verifier.model_fields_set else config.verifier
        return Stage(
            name=step.name if step else "",
            prompt=prompt.rstrip() + _SKILLS.format(skills) if skills else prompt,
            seconds=given.agent.timeout_sec or config.agent.timeout_sec or math.inf,
            user=given.agent.user or config.agent.user,
            inputs=_files(folder, f"{own}/workdir") if step else (),
            healthcheck=given.healthcheck,
            tests=Script(
                files=list(tests.values()),
                variables=host.fill_in(config.verifier.env | verifier.env),
                seconds=timed.timeout_sec,
                user=verifier.user or config.verifier.user,
            ),
            # What only the solution lacks keeps no agent from the task.
            solution=Script(
                files=solution if any(file.path == "solve.sh" for file in solution) else (),
                variables=(apart := HostVariables(self._settings.variables)).fill_in(config.solution.env),
                lacking=apart.lacking,
            ),
            min_reward=given.min_reward,
        )


def _task_folders(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.isfile(folder / CONFIG):  # noqa: PTH113
        yield folder
    elif depth and os.access(folder, os.R_OK) and folder.is_dir():
        for child in sorted(folder.iterdir()):
            if not (child.name.startswith(".") or is_stray(child)):
                yield from _task_folders(child, depth - 1)


def _own(folder: Path, name: str) -> Path:
    if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{path} is a link that leads out of its task. Tasks must hold their files themselves.")
    return path


def _files(folder: Path, name: str) -> list[File]:
    return [_runnable(file) if file.path in _SCRIPTS else file for file in read_tree(_own(folder, name), "")]


def _runnable(script: File) -> File:
    """As Windows saves it, its first line would name no program."""
    content = script.content.removeprefix(codecs.BOM_UTF8)
    from_windows = content.partition(b"\n")[0].endswith(b"\r")
    return File(script.path, content.replace(b"\r\n", b"\n") if from_windows else content, executable=True)
