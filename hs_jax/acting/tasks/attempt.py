"""One rollout's own copy of a task: its tools, their state, and the grader and the user that read that state."""

import dataclasses
from dataclasses import dataclass

from hs_jax.acting.plain.calling import arguments_for, call
from hs_jax.acting.plain.rewards import PlainReward, arguments_in_episode
from hs_jax.acting.plain.tools import FunctionTool, declared_tools, environment_among, fresh_toolkit, makers_of
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.acting.tasks.grader_limit import TimedGrader, plain_reward
from hs_jax.acting.tasks.users import PLAYED_BY_THE_JUDGE, User, user_named
from hs_jax.core.errors import UserError
from hs_jax.core.protocols import Task
from hs_jax.core.settings import SandboxSettings, ToolSettings, split_list


@dataclass(frozen=True)
class Attempt:
    task: Task  # With all tools but the built-in ones.
    user: User | None

    @property
    def exceptions(self) -> list[str]:
        """Those of the user's code that the episode went on from."""
        raisers = [part for part in (*self.task.tools, self.user) if isinstance(part, FunctionTool | User)]
        return [exception for part in raisers for exception in part.exceptions]


async def begin_attempt(catalog: Catalog, key: str, backstage: Backstage, tools: ToolSettings, seed: int) -> Attempt:
    """`seed` is the same for the rollouts that are compared, so that all meet the same problem."""
    task, seed = catalog.load(key, backstage), seed % 2**32  # NumPy takes no larger one.
    kit = await fresh_toolkit(_references(catalog, key, tools), task.metadata, seed)
    if kit.close:
        backstage.push_async_callback(call, kit.close, {})
    offered = tuple(
        dataclasses.replace(tool, seconds=tools.command_seconds, exceptions=[])
        if isinstance(tool, FunctionTool)
        else tool
        for tool in (*kit.tools, *task.tools)
    )
    task = dataclasses.replace(task, prompt=task.prompt + kit.opening, tools=offered)
    if reward := plain_reward(task):
        grader = TimedGrader(PlainReward(reward, kit.state), catalog.settings.grader_seconds)
        task = dataclasses.replace(task, grader=grader)
    if (user := _user(catalog, key, task, backstage, kit.state, seed)) and not task.prompt:
        task = dataclasses.replace(task, prompt=await user.opening())
    return Attempt(task, user)


def preview_attempt(catalog: Catalog, key: str, tools: ToolSettings) -> Attempt:
    """To be looked at, and not run. It checks that each function can be given what it takes, and calls none."""
    task, references = catalog.load(key), _references(catalog, key, tools)
    shown = [tool for reference in references for tool in declared_tools(reference)]
    environment = environment_among(references)
    state = environment or next((tool for tool in shown if not isinstance(tool, FunctionTool)), None)
    user = _user(catalog, key, task, Backstage(SandboxSettings()), state, 0)
    try:
        for maker in makers_of(environment) if environment else ():
            arguments_for(maker, {"seed": 0, **task.metadata}, {})
        if reward := plain_reward(task):
            arguments_in_episode(reward, task, (), state, sandbox=None)
        if user:
            user.arguments()
    except UserError as error:
        suite, task_id = catalog.entries[key]
        raise UserError(f"{suite.where(task_id)}: {error}") from error
    return Attempt(dataclasses.replace(task, tools=(*shown, *task.tools)), user)


def _references(catalog: Catalog, key: str, tools: ToolSettings) -> list[str]:
    return list(dict.fromkeys([*split_list(tools.extra), *catalog.set_of(key).tools]))


def _user(catalog: Catalog, key: str, task: Task, backstage: Backstage, state: object, seed: int) -> User | None:
    if not (name := catalog.set_of(key).user or catalog.settings.user):
        return None
    seconds = None if name == PLAYED_BY_THE_JUDGE else catalog.settings.grader_seconds  # The judge has its own limits.
    return User(user_named(name, backstage), task, state, seed, seconds)
