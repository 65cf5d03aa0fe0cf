"""Users' own pages, and what each harness shows of them."""

import http.server
import re

import pytest

from hs_jax.acting.browser import devtools
from hs_jax.acting.browser.keys import chord_events
from hs_jax.acting.harness.gui.styles import Commands
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.cli.main import main
from hs_jax.core.design.generate import generate
from hs_jax.core.design.sets import parse_set
from hs_jax.core.design.space import BROWSER, balance_of
from hs_jax.core.errors import ToolError, UserError
from hs_jax.core.settings import TaskSettings
from hs_jax.core.trajectory.messages import Message, ToolSpec
from tests.support.loopback import on_loopback
from tests.support.scripted import ScriptedEngine, call
from tests.support.web import Player, browse, write_page

COUNTER = "<button onclick='this.textContent = ++count'>0</button><script>var count = 0</script>"


def three_clicks(task, find):
    return [("click", (15, 15))] * 3


@pytest.mark.ci
@pytest.mark.parametrize(
    ("harness", "images", "trees"), [("v0n0a0k0", 4, 0), ("v1n0a1k1", 0, 3), ("v2n0a2k1", 3, 3), ("v2n0a0k2", 1, 1)]
)
async def test_the_view_and_the_memory_decide_what_the_last_request_holds(chromium, tmp_path, harness, images, trees):
    episode = await browse(
        write_page(tmp_path / "count", COUNTER, "count / 4"), player := Player(three_clicks), harness
    )
    last = player.requests[-1].messages
    assert (sum(len(m.images) for m in last), sum("] button" in m.content for m in last)) == (images, trees)
    assert last[1].content.startswith("Do it.") and (episode.reward, episode.status) == (0.75, "completed")
    assert [(screen.action, screen.point) for screen in episode.screens] == [("click", (15, 15))] * 3


@pytest.mark.ci
async def test_a_site_keeps_working_through_links_forms_dialogs_and_requests(chromium, tmp_path):
    html = """<a href="https://elsewhere.test/">away</a>
        <button onclick="confirm('Sure?') && (location = 'two/')">é</button>"""
    folder = write_page(
        tmp_path / "site", html, "({reward: location.search == '?q=n%C3%A9e', words})", ended="!!location.search"
    )
    (folder / "two").mkdir()
    (folder / "two" / "words.json").write_text("7")
    (folder / "two" / "index.html").write_text(
        "<form><input name=q autofocus></form><div style='height: 900px'></div><p>The end</p><script>var words;"
        "fetch('words.json').then((answer) => answer.json()).then((found) => (words = found))</script>"
    )

    def script(task, find):
        yield "click", find("link")
        yield "click", find("button", "é")
        assert not find("text", "The end")
        yield from [("type", "néx"), ("key", "BackSpace"), ("key", "End"), ("type", "e\n"), ("type", "too late")]

    episode = await browse(folder, Player(script))
    assert (episode.reward, episode.grade.scores, len(episode.screens)) == (1, {"words": 7}, 6), episode.error


@pytest.mark.ci
async def test_the_page_reaches_neither_its_check_nor_the_network_even_if_the_sandbox_may(chromium, tmp_path):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with on_loopback(Handler) as url:
        html = f"""<script>var seen = []; for (const url of ["page.toml", ".env", "{url}/x"])
            fetch(url).then((answer) => seen.push(answer.status), () => seen.push(0));
            new WebSocket("{url.replace("http", "ws")}")</script>"""
        folder = write_page(tmp_path / "nosy", html, "seen.sort().join() == '0,404,404'")
        (folder / ".env").write_text("KEY=1")
        episode = await browse(folder, Player(lambda *_: [("wait", 5)]), overrides={"sandbox.network": True})
    assert episode.reward == 1 and not asked


@pytest.mark.ci
@pytest.mark.parametrize("any_scripts", [False, True])
async def test_typed_text_runs_only_if_the_page_allows_any_script(chromium, tmp_path, any_scripts):
    html = """<input autofocus onchange="notes.innerHTML += this.value &amp;&amp; this.value"><p id=notes>"""
    check = "({reward: !!window.done, shown: notes.children.length})"
    folder = write_page(tmp_path / "notes", html, check, any_scripts=any_scripts)
    grade = (await browse(folder, Player(lambda *_: [("type", "<img src=x onerror='done = 1'>\n")]))).grade
    assert (grade.reward, grade.scores) == (any_scripts, {"shown": 1})
    assert ("Content Security Policy" in grade.output) != any_scripts


@pytest.mark.ci
async def test_dialogs_new_tabs_and_long_text_reach_the_model(chromium, tmp_path):
    html = """<button onclick="alert('Wrong \\ud800')">Go</button><a href="two.html" target="_blank">on</a>"""
    script = "const far = scrollY > 300; far"
    folder = write_page(tmp_path / "site", html, script, ended=script)
    (folder / "two.html").write_text("<p>" + " ".join(f"😀word{number}" for number in range(300)))

    def actions(task, find):
        yield from [("click", find("button")), ("click", find("link")), *[("scroll", "down")] * 9]

    episode = await browse(folder, Player(actions))
    said = [message.content for message in episode.messages if message.role == "tool"]
    assert episode.reward == 1 and len(said) == 7 and "It said: Wrong" in said[0]
    top, below = (list(map(int, re.findall(r"word(\d+)", text))) for text in (said[1], said[5]))
    assert top == list(range(len(top))) and below == list(range(below[0], below[-1] + 1)) and below[0] > top[-1]


@pytest.mark.ci
def test_the_check_of_a_page_tells_its_errors(chromium, tmp_path, capsys):
    html = "<script src=app.js></script><script src=https://cdn.test/a.js></script><script>missing()</script>"
    assert main(["tasks", "check", str(write_page(tmp_path / "dead", html, ended="done ==="))]) == 0
    told = capsys.readouterr().err
    assert all(word in told for word in ("app.js", "cdn.test", "missing is not defined", "`ended` raised SyntaxError"))


@pytest.mark.ci
async def test_mistakes_are_told_and_a_page_that_the_agent_hangs_is_scored(chromium, tmp_path, monkeypatch):
    folder = write_page(tmp_path / "trap", "<button onclick='for (;;);'>Go</button>", "true")

    def script(task, find):
        yield from [("click", (999,)), ("key", "Hyper"), ("wait", 61), "click(1, 2, 3)", "type(x)"]
        monkeypatch.setattr(devtools, "PATIENCE_SECONDS", 2)
        yield "click", find("button")

    episode = await browse(folder, Player(script), "v1n2a2k0")
    told = [message.content.partition("\n")[0] for message in episode.messages[3::2]]
    assert all(
        word in text for word, text in zip(["999", "Hyper", "60", "click(element)", "quotes"], told, strict=True)
    )
    assert (episode.status, episode.reward) == ("sandbox_lost", 0)


@pytest.mark.ci
@pytest.mark.parametrize(("check", "said"), [("nothing.here", "ReferenceError"), ("'yes'", "must give")])
async def test_a_faulty_check_is_a_crashed_grader(chromium, tmp_path, check, said):
    episode = await browse(write_page(tmp_path / "page", COUNTER, check), Player(three_clicks), "v0n0a0k2")
    assert episode.grade.crashed and said in episode.grade.output


@pytest.mark.ci
async def test_a_browser_that_does_not_start_is_no_score(chromium, tmp_path, monkeypatch):
    monkeypatch.setattr(devtools, "CHROMIUM", "no-such-browser")
    episode = await browse(write_page(tmp_path / "page", COUNTER), Player(three_clicks))
    assert episode.status == "sandbox_error" and "did not start" in episode.error and "No such file" in episode.error


@pytest.mark.ci
async def test_any_harness_can_use_the_page_and_its_shell_finds_no_browser(chromium, tmp_path, tiny_model):
    look = call("execute_bash", command="cat /proc/*/comm")
    engine = ScriptedEngine(tiny_model, [call("click", element=1), call("screenshot"), look, "Done."])
    folder, overrides = write_page(tmp_path / "count", COUNTER, "count"), {"tools.builtin": "execute_bash"}
    episode = await browse(folder, engine, "S0T0O1C0W0", overrides, model=tiny_model)
    clicked, seen, processes = (message for message in episode.messages if message.role == "tool")
    assert episode.reward == 1 and '[1] button "1"' in clicked.content and seen.images[0].width == 300
    assert "python" in processes.content and "chrom" not in processes.content


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda folder: (folder / "index.html").unlink(), "has no index.html"),
        (lambda folder: (folder / "page.toml").write_text('prompt = "Go"\nchek = "1"'), "Did you mean check"),
        (lambda folder: (folder / "out").symlink_to(folder.parent), "no plain file"),
    ],
)
def test_a_faulty_page_is_refused_by_name(tmp_path, change, said):
    change(write_page(tmp_path / "pages" / "one", COUNTER))
    with pytest.raises(UserError, match=said):
        Catalog(str(tmp_path / "pages"), TaskSettings()).fingerprint()


def test_an_edit_to_a_site_changes_its_fingerprint(tmp_path):
    folder = write_page(tmp_path / "one", COUNTER)
    before = Catalog(str(folder), TaskSettings()).fingerprint()
    (folder / "index.html").write_text(COUNTER + " ")
    assert Catalog(f"pages:{folder}", TaskSettings()).fingerprint() != before


@pytest.mark.parametrize(
    ("reply", "arguments"),
    [
        ("First click(1, 2) failed.\n```\nclick(3, y=-4.5)\n```", {"x": 3, "y": -4.5}),
        ("click(3, 4). That is the button (I think).", {"x": 3, "y": 4}),
        ("click(3, 4)\nThen more click(s).", {"x": 3, "y": 4}),
        ("Not click(1, 2) but click(3, 4)", {"x": 3, "y": 4}),
        ("click(':) click(1)')", {"x": ":) click(1)"}),
        *((f"click({text}", None) for text in ["1, 2", "1e999, 2)", "__import__('os'))", "'\\ud800')", "(" * 9999]),
    ],
)
def test_a_command_is_read_and_never_run(reply, arguments):
    style = Commands([ToolSpec("click", "", {"properties": {"x": {}, "y": {}}})])
    (written,) = style.calls(Message("assistant", reply))
    if arguments:
        assert style.resolve(written).arguments == arguments
    else:
        with pytest.raises(ToolError, match=r"click\(x, y\)"):
            style.resolve(written)


@pytest.mark.parametrize(
    ("chord", "key", "modifiers", "text"),
    [
        ("+", "+", 0, "+"),
        ("ctrl++", "+", 2, ""),
        ("Shift + a", "a", 8, "A"),
        ("page_down", "PageDown", 0, ""),
        (" ", " ", 0, " "),
    ],
)
def test_keys_are_read_as_models_write_them(chord, key, modifiers, text):
    down, _ = chord_events(chord)
    assert (down["key"], down["modifiers"], down["text"]) == (key, modifiers, text)


def test_the_sets_are_balanced_disjoint_and_made_by_the_design_code(capsys):
    assert generate(BROWSER, 9, 0) == (list(parse_set("gui9")), list(parse_set("gui9-heldout")))
    for name, space in [("gui9", BROWSER), ("text9", dict.fromkeys("nak", 3))]:
        train, heldout = parse_set(name), parse_set(f"{name}-heldout")
        assert balance_of(train, space).strength == balance_of(heldout, space).strength == 2
        assert not set(train) & set(heldout)
    assert {code[:2] for code in parse_set("text9,text9-heldout")} == {"v1"}
    assert main(["design", "--harnesses=text9"]) == 0 and "strength-2" in capsys.readouterr().out
    assert main(["design", "--harnesses=gui9,base"]) == 2
    assert main(["design", "--harnesses=gui9"]) == main(["harness", "show", "V2N1A1K0"]) == 0
    shown = capsys.readouterr().out
    assert "strength-2 orthogonal array" in shown and '"computer"' in shown and "1000, 1000" in shown


@pytest.mark.parametrize(
    ("tasks", "harness", "said"),
    [
        ("builtin:test", "gui9", "has no page"),
        ("miniwob:click-tab", "v3n0a0k0", "0 to 2"),
        ("miniwob:click-tab", "gui9+vague", "perturbed"),
    ],
)
def test_a_harness_that_does_not_fit_is_refused_before_anything_runs(
    bubblewrap, tmp_path, capsys, tasks, harness, said
):
    command = ["eval", "--model=nano", f"--tasks={tasks}:size=2", f"--harnesses={harness}", f"--workdir={tmp_path}"]
    assert main(command) == 2 and said in capsys.readouterr().err
