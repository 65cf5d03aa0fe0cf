"""Episodes on a page, with a policy that reads only the text that its harness shows."""

import json
import re
from typing import NamedTuple

from hs_jax.acting.rollout.episode import Environment, EpisodeSpec, run_episode
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall
from tests.support.scripted import settings_with


class Line(NamedTuple):
    target: tuple
    role: str
    name: str


class Player:
    """A `TextEngine`. `script(task, find)` yields actions, and `find(role, name, nth)` looks in the newest tree."""

    def __init__(self, script):
        self.requests, self._script, self._actions, self._lines = [], script, None, []

    def find(self, role, name=None, nth=0):
        found = [line.target for line in self._lines if line.role == role and name in (None, line.name)]
        return found[nth] if nth < len(found) else None

    async def reply(self, request):
        self.requests.append(request)
        found = re.findall(r'^ *\[([\d, ]+)\] (\S+)(?: "(.*)")?', request.messages[-1].content, re.MULTILINE)
        self._lines = [Line(tuple(map(int, target.split(","))), role, name) for target, role, name in found]
        self._actions = self._actions or iter(self._script(request.messages[1].content.partition("\n")[0], self.find))
        action = next(self._actions, "Done.")
        return Reply(
            Message("assistant", action) if isinstance(action, str) else _written(*action, tools=request.tools)
        )


def _written(name, *values, tools):
    values = [part for value in values for part in (value if isinstance(value, tuple) else [value])]
    if not tools:
        return Message("assistant", f"I will {name}.\n{name}({json.dumps(values)[1:-1]})")
    target = ["x", "y"] if len(values) - (name == "scroll") == 2 else ["element"]
    names = {"click": target, "scroll": ["direction", *target], "type": ["text"], "key": ["keys"], "wait": ["seconds"]}
    arguments = dict(zip(names.get(name, ()), values, strict=False))
    call = ("computer", {"action": name} | arguments) if tools[0].name == "computer" else (name, arguments)
    return Message("assistant", "", tool_calls=(ToolCall("", *call),))


async def browse(tasks, player, harness="v1n2a0k0", overrides=None, nth=0, model=None):
    s = settings_with(overrides)
    environment = Environment(str(tasks), model, True, s.tasks, s.harnesses, s.tools, s.rollout, s.sandbox)
    task = list(open_catalog(str(tasks), s.tasks).entries)[nth]
    return await run_episode(EpisodeSpec(task, harness, 1, 0, 0, environment), player)


def write_page(folder, html, check="false", **config):
    folder.mkdir(parents=True)
    (folder / "index.html").write_text(html)
    config = {"prompt": "Do it.", "check": check, "width": 300, "height": 200} | config
    (folder / "page.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items()))
    return folder


def quoted(task):
    return re.findall(r'"(.*?)"', task)


def click_button(task, find):
    yield "click", find("button", quoted(task)[0])


def fill_in(find, *texts, button="Submit"):
    for nth, text in enumerate(texts):
        yield from [("click", find("textbox", nth=nth)), ("type", text)]
    yield "click", find("button", button)


def tick(role):
    def script(task, find):
        for name in re.match(r"Select (.*) and click", task)[1].split(", "):
            yield from [("click", find(role, name))] * (name != "nothing")
        yield "click", find("button", "Submit")

    return script


def choose_list(task, find):
    name = re.match(r"Select (.*) from the list", task)[1]
    yield "click", find("combobox")
    while not find("option", name):
        yield "scroll", "down", find("option", nth=2)
    yield "click", find("option", name)
    yield "click", find("button", "Submit")


def click_collapsible(task, find):
    yield "click", find("tab")
    while not find("button", "Submit"):
        yield "scroll", "down"
    yield "click", find("button", "Submit")


def copy_paste(task, find):
    yield from [("click", find("textbox")), ("key", "Control+a"), ("key", "ctrl+c")]
    yield from [("click", find("textbox", nth=1)), ("key", "Control+v"), ("click", find("button", "Submit"))]


def button_delay(task, find):
    yield "click", find("button", "ONE")
    yield "wait", int(re.search(r"wait (\d+) second", task)[1]) - 0.99  # Two actions take a second by themselves.
    yield "click", find("button", "TWO")


SOLUTIONS = {
    "click-button": click_button,
    "click-link": lambda task, find: [("click", find("text", quoted(task)[0]))],
    "click-test": lambda task, find: [("click", find("button"))],
    "click-dialog": lambda task, find: [("click", find("button", "Close"))],
    "click-tab": lambda task, find: [("click", find("tab", re.search(r"Tab #\d", task)[0]))],
    "focus-text": lambda task, find: [("click", find("textbox"))],
    "click-checkboxes": tick("checkbox"),
    "click-option": tick("radio"),
    "enter-text": lambda task, find: fill_in(find, *quoted(task)),
    "enter-password": lambda task, find: fill_in(find, *quoted(task) * 2),
    "login-user": lambda task, find: fill_in(find, *quoted(task), button="Login"),
    "choose-list": choose_list,
    "click-collapsible": click_collapsible,
    "copy-paste": copy_paste,
    "button-delay": button_delay,
}
