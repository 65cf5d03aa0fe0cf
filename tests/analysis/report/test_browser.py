"""The page in headless Chromium, which has no network."""

import dataclasses
import shutil

import pytest
from playwright.sync_api import expect

from hs_jax.analysis.report import findings
from hs_jax.analysis.report.write import write_report
from hs_jax.core.design.sets import SETS
from hs_jax.core.trajectory.episode import Screen
from hs_jax.core.trajectory.messages import Message, Reply
from hs_jax.core.trajectory.store import write_episodes
from hs_jax.core.trajectory.tree import Call, Tokens
from hs_jax.workdir.writer import Workdir
from tests.support.browser import CHROMIUM, chromium
from tests.support.vision import picture
from tests.support.workdirs import episode, write_config, write_evaluation, write_results, write_rows

pytestmark = pytest.mark.ci
expect.set_options(timeout=60_000)  # Only a failure waits this long.

MARKUP = """'"></script><script>window.ran = 1</script><img src="x.png" onerror="window.ran = 1"><!--<script>"""
BASE, TASKS = "S0T0O0C0W0", [f"suite/t{number}" for number in range(10)]


@pytest.fixture(scope="module")
def browser(bubblewrap):
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser):
    """Afterwards, checks that the page asked for nothing but itself and reported no error."""
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def go(workdir):
        page.goto(write_report([str(workdir)]).as_uri())
        return page

    yield go
    assert (requests, errors) == ([page.url.partition("#")[0]], [])
    page.close()


@pytest.fixture(scope="module")
def blind(tmp_path_factory):
    """Fails under T2 after training, and one episode has no score."""
    run = write_config(tmp_path_factory.mktemp("blind"), "train", {"train.steps": 2})
    write_rows(run / "metrics.jsonl", *({"step": n, "reward_mean": n / 2, "tokens_trained": 4000} for n in (1, 2)))
    cells = [(task, name) for task in TASKS for name in SETS["heldout18"]]
    write_results(run / "eval" / "step_000000", [episode(*cell, 0.25) for cell in cells])
    episodes = [episode(task, name, float("T2" not in name)) for task, name in cells]
    write_results(run / "eval" / "step_000002", [*episodes, episode(TASKS[0], BASE, None, outputs=["Error: no."])])
    return run


def test_markup_in_model_output_and_in_every_name_stays_text(visit, tmp_path):
    episodes = [episode(MARKUP, name, name == BASE, outputs=[MARKUP], answer=MARKUP) for name in (MARKUP, BASE)]
    run = write_evaluation(tmp_path / "<img src=x>", [*episodes, episode(f"{MARKUP}2", MARKUP, 1)])
    suites = {MARKUP: {"official": False, "deviations": [MARKUP]}}
    write_rows(run / "tasks.json", {"suites": suites, "categories": {MARKUP: MARKUP}, "skipped": {MARKUP: MARKUP}})
    write_rows(run / "behaviours.jsonl", {"harness": MARKUP, "judge": MARKUP, "scores": {MARKUP: 3}})
    page = visit(run)
    page.locator(".strips a").click()
    expect(page.locator("#matches")).to_have_text("2 shown.")
    expect(page.locator("#episode pre").last).to_have_text(MARKUP)
    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 2, 0]


def test_an_effect_leads_to_its_episodes_and_filters_narrow_them(visit, blind):
    page = visit(blind)
    matches = page.locator("#matches")
    expect(matches).to_have_text("181 shown.")
    page.get_by_text("Show more").click()
    expect(page.locator(".entry")).to_have_count(181)
    page.locator(".effects .loss a").click()
    expect(matches).to_have_text("60 shown.")
    assert all("T2" in text for text in page.locator(".entry small").all_inner_texts())
    assert set(page.locator(".entry .chip").all_inner_texts()) == {"0"}
    for name, value, count in [
        ("harness", f"name:{SETS['heldout18'][0]}", 10),
        ("harness", "level:W1", 60),
        ("status", "engine_error", 1),
        ("mark", "errors", 1),
        ("least", "50", 120),
        ("most", "0", 60),
        ("task", "T3", 18),
    ]:
        page.get_by_text("Clear filters").click()
        field = page.locator(f"#filters [name={name}]")
        field.fill(value) if name in ("least", "most", "task") else field.select_option(value)
        expect(matches).to_have_text(f"{count} shown.")


def test_filters_know_level_0_of_a_users_component(visit, tmp_path):
    names = [BASE, "S0T0O3C0W0", f"{BASE}M1", "codex"]
    page = visit(write_evaluation(tmp_path, [episode(TASKS[0], name, 1) for name in names]))
    for level, count in [("M0", 2), ("M1", 1), ("O3", 1)]:
        page.select_option("#filters [name=harness]", f"level:{level}")
        expect(page.locator("#matches")).to_have_text(f"{count} shown.")


def test_the_switches_for_the_axis_and_the_evaluation(visit, blind):
    page = visit(blind)
    expect(page.locator("figure").first).not_to_contain_text("8k", use_inner_text=True)
    page.select_option("#x", "tokens")
    expect(page.locator("figure").first).to_contain_text("8k", use_inner_text=True)
    page.select_option("#evaluation", index=0)
    expect(page.locator(".effects .loss:visible")).to_have_count(0)
    page.locator(".evaluation:visible .heat a").first.click()
    expect(page.locator(".entry .chip")).to_have_text(["25"] * 10)


def test_the_page_states_its_sample_and_fits_a_phone(visit, blind, monkeypatch):
    monkeypatch.setattr(findings, "MOST_EPISODES", 90)
    page = visit(blind)
    expect(page.locator("#sample")).to_contain_text("a sample of 30 of the 181 episodes")
    expect(page.locator(".entry", has_text="engine_error")).to_have_count(1)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_branches_and_trained_tokens(visit, tmp_path, tiny_model):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))

    def call(parent, asked, said, **more):
        context, sampled = (tuple(tokenizer.encode(text, add_special_tokens=False).ids) for text in (asked, said))
        tokens = Tokens(context, sampled, (-0.7,) * len(sampled), 0)
        return Call(parent, "main", (Message("user", asked),), Reply(Message("assistant", said)), tokens=tokens, **more)

    calls = call(None, "Begin.", "First."), call(0, "Go on.", "Kept."), call(0, "Again.", "Dropped.", dead=True)
    run = write_config(tmp_path / "run", "train")
    shutil.copytree(tiny_model, run / "model")
    write_rows(run / "metrics.jsonl", {"step": 1})
    group = [episode(task, BASE, reward, n, 1) for n, (task, reward) in enumerate([("a", 0), ("a", 1), ("flat", 1)])]
    write_episodes(Workdir(run).episodes_of(1), [dataclasses.replace(one, calls=calls) for one in group])
    page = visit(run)
    expect(page.locator(".trained pre")).to_have_text(["First.", "Kept."])
    page.select_option("#branch", index=1)
    expect(page.locator(".message pre")).to_have_text(["Begin.", "First.", "Again.", "Dropped."])
    page.select_option("#view", "tokens")
    assert page.locator(".transcript").text_content() == "Begin.First.Again.Dropped."
    assert "".join(page.locator("mark.trained").all_text_contents()) == "First."
    page.locator(".entry", has_text="flat").click()
    expect(page.locator("#episode")).to_contain_text("Not trained: its whole group scored the same")
    expect(page.locator(".trained")).to_have_count(0)


def test_each_action_is_drawn_on_its_screenshot(visit, tmp_path):
    screens = Screen(picture(200, 100), "click", (50, 75)), Screen(picture(200, 100, seed=1), f"type {MARKUP}")
    played = dataclasses.replace(episode(TASKS[0], "v0n0a0k0", 1.0), screens=screens)
    run = write_config(tmp_path / "run", "train", {"train.steps": 1})
    write_episodes(Workdir(run).episodes_of(1), [played])
    page = visit(run)
    expect(page.locator(".screens figcaption")).to_have_text(["1. click", f"2. type {MARKUP}"])
    page.wait_for_function("() => [...document.images].every((image) => image.naturalWidth == 200)")
    image, ring = page.locator(".screens img").first.bounding_box(), page.locator(".point").bounding_box()
    centre = [ring[axis] + ring[size] / 2 - image[axis] for axis, size in (("x", "width"), ("y", "height"))]
    assert centre == pytest.approx([50, 75], abs=1)
