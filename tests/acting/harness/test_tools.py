import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from hs_jax.acting.harness.dispatch import run_call, with_canonical_form
from hs_jax.acting.harness.factory import make_harness
from hs_jax.acting.sandbox.files import read_file, write_file
from hs_jax.core.errors import UserError
from hs_jax.core.settings import HarnessSettings, ToolSettings
from hs_jax.core.trajectory.messages import ToolCall


async def use(sandbox, name, arguments, level=0, **settings):
    tools = make_harness(f"S0T{level}O0C0W0", HarnessSettings(), ToolSettings(**settings)).blueprint.tools
    return (await run_call(ToolCall("id", name, arguments), tools, sandbox, 1000)).text


async def test_files_are_written_edited_read_and_listed(sandbox):
    async def editor(action, path="d/a.txt", **more):
        return await use(sandbox, "file_editor", {"action": action, "path": path, **more})

    await editor("write", content="one\ntwo\nthree\n")
    await editor("edit", old_text="two", new_text="2")
    assert await editor("read") == "one\n2\nthree"
    assert await editor("read", start_line=2, end_line=2) == "2"
    assert await editor("read", ".") == "d/\nd/a.txt"
    assert "occurs 3 times" in await editor("edit", old_text="e", new_text="")
    assert "not in the file" in await editor("edit", old_text="four", new_text="")
    assert await editor("read", "nowhere") == "Error: no such file: nowhere"


async def test_an_edit_keeps_the_files_own_bytes_and_line_ends(sandbox):
    await write_file(sandbox, "a", b"caf\xe9\r\nx\r\ny\r\n")
    await use(sandbox, "file_editor", {"action": "edit", "path": "a", "old_text": "x\ny", "new_text": "1\n2"})
    assert await read_file(sandbox, "a") == b"caf\xe9\r\n1\r\n2\r\n"


async def test_commands_report_output_failure_and_timeouts(sandbox):
    assert await use(sandbox, "execute_bash", {"command": "echo a; echo b >&2; exit 3"}) == "a\nb\n[exit code 3]"
    assert await use(sandbox, "code_interpreter", {"code": "print(6 * 7)"}) == "42"
    endless = {"code": "print('so far')\nwhile True: pass"}
    assert await use(sandbox, "code_interpreter", endless, command_seconds=1) == "so far\n[stopped after 1 seconds]"


@pytest.mark.parametrize(
    ("level", "name", "arguments", "observation"),
    [
        (0, "invented", {}, "unknown tool invented"),
        (1, "execute_bash", {"command": "true"}, "run_shell_command"),
        (0, "execute_bash", ["true"], "must be a JSON object"),
        (0, "execute_bash", {}, "'command' is a required"),
        (0, "execute_bash", {"command": 5}, "not of type 'string'"),
        (0, "execute_bash", {"command": "a\0b"}, "cannot start"),
        (0, "execute_bash", {"command": "x" * 300_000}, "cannot start"),
        (0, "execute_bash", {"command": "seq 100000"}, "the middle is left out"),
        (2, "fn_7c2e", {"command": "true"}, "The parameters are: p1"),
        (2, "fn_b914", {"p1": "write", "p2": "a"}, "'p3' is required"),
        (1, "set_display_theme", {"theme": "dark"}, "OK"),
        (0, "web_search", {"query": "x"}, "offline"),
        (0, "web_fetch", {"url": "corpus://x"}, "offline"),
    ],
)
async def test_whatever_goes_wrong_is_an_observation(sandbox, level, name, arguments, observation):
    text = await use(sandbox, name, arguments, level)
    assert observation in text
    assert len(text) < 1100


def test_a_call_is_also_kept_in_canonical_form():
    tools = make_harness("S0T2O0C0W0", HarnessSettings(), ToolSettings()).blueprint.tools
    call = with_canonical_form(ToolCall("id", "fn_b914", {"p1": "read", "p2": "a"}), tools)
    assert (call.canonical_name, call.canonical_arguments) == ("file_editor", {"action": "read", "path": "a"})


async def test_a_corpus_is_searched_and_fetched(tmp_path):
    rows = [
        {"title": "Tides", "url": "wiki://tides", "text": "The moon pulls the oceans."},
        {"text": "Bread needs yeast."},
    ]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    corpus = str(tmp_path / "c.jsonl")
    found = await use(None, "web_search", {"query": 'ocean" NOT (pull*'}, search=corpus)
    assert found == "1. Tides\nwiki://tides\nThe moon pulls the oceans."
    assert await use(None, "web_search", {"query": "?"}, search=corpus) == "No results."
    assert await use(None, "web_fetch", {"url": "corpus://1"}, search=corpus) == "Bread needs yeast."


async def test_a_searxng_endpoint_is_asked_for_json():
    async def search(request):
        if request.query["q"] == "break":
            return web.Response(text="<html>")
        hit = {"title": request.query["q"], "url": "wiki://a", "content": request.query["format"]}
        return web.json_response({"results": [hit]})

    app = web.Application()
    app.router.add_get("/search", search)
    async with TestServer(app, host="127.0.0.1") as server:
        endpoint = str(server.make_url("/"))
        assert await use(None, "web_search", {"query": "a&b=c"}, search=endpoint) == "1. a&b=c\nwiki://a\njson"
        assert "search service failed" in await use(None, "web_search", {"query": "break"}, search=endpoint)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("system0.jinja", "", "mean system_0.jinja"),
        ("system_0.jinja", "{{ oops }}", "oops"),
        ("tools.toml", "[", "tools"),
        ("tools.toml", "tools.web_fetch.names = ['a']", "two names"),
        ("system_0.jinja", "{% include 'x' %}", "system_0"),
    ],
)
def test_a_mistake_in_a_wording_folder_names_its_file(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        make_harness("S0T0O0C0W0", HarnessSettings(wording=str(tmp_path)), ToolSettings())
