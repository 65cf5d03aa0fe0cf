"""MiniWoB++'s own pages, in real Chromium."""

import asyncio
import dataclasses
import itertools
import statistics

import pytest

from hs_jax.acting.browser import devtools
from hs_jax.acting.browser.site import answer
from hs_jax.acting.browser.tools import visit_of
from hs_jax.acting.rollout.pool import map_concurrently
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.core.errors import UserError
from hs_jax.core.settings import SandboxSettings, TaskSettings
from hs_jax.jobs.training.monitor.metrics import episode_metrics
from tests.support.processes import children, count_descriptors, processes_with, unique_seconds
from tests.support.web import SOLUTIONS, Player, browse, click_button, quoted


@pytest.mark.ci
@pytest.mark.parametrize("page", SOLUTIONS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in (1, 2))])
async def test_a_script_earns_all_under_each_naming_and_doing_nothing_earns_none(chromium, page, seed):
    harnesses = [f"v1n{naming}a{(naming + seed + len(page)) % 3}k2" for naming in range(3)]
    played = [browse(f"miniwob:{page}", Player(SOLUTIONS[page]), name, nth=seed) for name in harnesses]
    *solved, idle = await asyncio.gather(*played, browse(f"miniwob:{page}", Player(lambda *_: ()), nth=seed))
    assert [(episode.reward, episode.status) for episode in solved] == [(1, "completed")] * 3, solved[0].messages
    assert (idle.reward, idle.grade.crashed, idle.screens) == (0, False, ())


@pytest.mark.ci
@pytest.mark.parametrize("style", range(3))
async def test_actions_count_as_tool_calls_in_every_style(chromium, style):
    """Or a run without signal is blamed on a model that calls no tools."""
    players = Player(SOLUTIONS["enter-text"]), Player(lambda *_: ())
    episodes = [await browse("miniwob:enter-text", player, f"v1n2a{style}k2") for player in players]
    assert [episode_metrics([episode], [0])["tool_calls"] for episode in episodes] == [3, 0]


@pytest.mark.ci
async def test_a_mistake_ends_the_task_and_there_is_no_second_try(chromium):
    def wrong_then_right(task, find):
        right = find("button", quoted(task)[0])
        yield from [("click", find("button", "next")), ("click", right), ("click", right)]

    under_gui, under_base = [
        await browse("miniwob:click-button", Player(wrong_then_right), name) for name in ("v1n2a0k0", "S0T0O0C0W0")
    ]
    assert len(under_gui.calls) == len(under_base.screens) == 1 and "has ended" in under_base.messages[-2].content
    assert [(episode.reward, episode.grade.scores) for episode in (under_gui, under_base)] == [(0, {"raw": -1})] * 2


@pytest.mark.ci
@pytest.mark.parametrize("guarded", [True, False])
async def test_markup_that_a_page_is_given_cannot_set_the_reward(chromium, guarded):
    """As a page would that puts what the agent typed into its HTML."""
    async with Backstage(SandboxSettings()) as backstage:
        visit = visit_of(Catalog("miniwob:enter-text", TaskSettings()).load("miniwob-train/enter-text-0", backstage))
        visit.page = dataclasses.replace(visit.page, any_scripts=not guarded)
        await visit.begin()
        await visit.window.evaluate("""area.innerHTML = '<img src=x onerror="core.endEpisode(1)">'""")
        await visit.wait()
        assert (await visit.grade(None, None, ())).reward == (not guarded)


@pytest.mark.ci
async def test_a_slow_model_sees_what_a_quick_one_sees(chromium):
    class Slow(Player):
        async def reply(self, request):
            await asyncio.sleep(1.3)
            return await super().reply(request)

    def watch(task, find):
        return [("wait", 0.25), ("click", (5, 5)), ("wait", 1)]

    quick, slow = await asyncio.gather(
        *(browse("miniwob:moving-items", kind(watch), "v0n0a0k0") for kind in (Player, Slow))
    )
    assert quick.messages == slow.messages and len({screen.image for screen in quick.screens}) == 3


def test_the_splits_share_no_seed_and_only_the_pages_are_served():
    train, test = (Catalog(f"miniwob:click-link:click-tab{end}", TaskSettings()) for end in ("", ":test:size=3"))
    assert [key.partition("/")[2] for key in test.entries] == [
        "click-link-1000000",
        "click-tab-1000000",
        "click-link-1000001",
    ]
    assert max(visit_of(train.load(key)).page.seed for key in train.entries) == 499
    assert len(Catalog("miniwob:all:size=1", TaskSettings()).entries) == 130
    page = visit_of(train.load("miniwob-train/click-link-0")).page
    paths = ["core/core.js", "../reward.py", "%2e%2e/reward.py", "core/"]
    assert [answer(page, f"https://page.test/{path}")["responseCode"] for path in paths] == [200, 404, 404, 404]
    assert answer(page, "https://page.test.example/core/core.js") is None


@pytest.mark.parametrize(
    ("spec", "said"), [("click-buton", "mean click-button"), ("test", "Write pages"), ("", "Write")]
)
def test_a_wrong_spec_is_explained(spec, said):
    with pytest.raises(UserError, match=said):
        Catalog(f"miniwob:{spec}", TaskSettings())


@pytest.mark.parametrize("count", [pytest.param(8, marks=pytest.mark.ci), pytest.param(200, marks=pytest.mark.full)])
async def test_episodes_side_by_side_and_cancelled_ones_leave_no_process(chromium, monkeypatch, count):
    monkeypatch.setattr(devtools, "_FLAGS", (*devtools._FLAGS, word := f"--user-agent={unique_seconds()}"))
    before, alive = children(), []

    def script(task, find):
        alive.append(len(children() - before) * bool(processes_with(word)))
        return click_button(task, find)

    episodes = await map_concurrently(
        lambda nth: browse("miniwob:click-button", Player(script), nth=nth), range(count), 8
    )
    assert statistics.mean(episode.reward for episode in episodes) == 1 and 1 < max(alive) <= 8
    descriptors = count_descriptors()
    for seconds in (0.01, 0.03, 0.06, 0.12, 0.25, 0.5):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(
                browse("miniwob:click-button", Player(lambda *_: itertools.repeat(("wait", 60)))), seconds
            )
    assert children() <= before and not processes_with(word) and count_descriptors() <= descriptors
