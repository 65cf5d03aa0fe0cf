"""The Hub's own client, against a server on loopback that has files and answers 404 to every listing."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.loopback import on_loopback

DESCRIPTION = {"config.json": "{}", "generation_config.json": '{"eos_token_id": 2}', "tokenizer.json": "words"}
WHOLE = {"model.safetensors": "all"}
INDEX = {"weight_map": {"a": "model-1.safetensors", "b": "model-1.safetensors", "c": "last.safetensors"}}
SHARDED = {"model.safetensors.index.json": json.dumps(INDEX), "model-1.safetensors": "ab", "last.safetensors": "c"}
UNWANTED = {"pytorch_model.bin": "pickled", "README.md": "text"}
FIND = """
import sys
from hs_jax.core.errors import UserError
from hs_jax.core.files.models import find_model
try:
    print(find_model("owner/model", weights=sys.argv[1] == "True"))
except UserError as error:
    print(error)
"""


@pytest.fixture
def hub(tmp_path):
    """Its `find` gives the files of the model's folder, or the error's text."""
    hub = SimpleNamespace(files=DESCRIPTION | WHOLE | UNWANTED, commit="a" * 40, refused=(), codes=False, sent=[])
    hub.pinned = True  # Whether it serves a commit by its name.

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            folder, _, name = self.path.rpartition("/")
            known = folder in (f"/owner/model/resolve/{revision}" for revision in ("main", hub.pinned and hub.commit))
            status = 403 if name in hub.refused else 200 if known and name in hub.files else 404
            content = hub.files[name].encode() if status == 200 else b""
            self.send_response(status)
            if status == 200 or (hub.codes and known):
                self.send_header("X-Repo-Commit", hub.commit)
            if status == 404 and hub.codes and known:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET" and status == 200:
                hub.sent.append(name)
                self.wfile.write(content)

        def do_GET(self):
            self.do_HEAD()

        def log_message(self, *arguments):
            pass

    def find(weights=True, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
        said = subprocess.check_output([sys.executable, "-c", FIND, str(weights)], env=environment, text=True).strip()
        return {file.name: file.read_text() for file in Path(said).iterdir()} if said.startswith("/") else said

    with on_loopback(Handler) as url:
        hub.find = find
        yield hub


@pytest.mark.parametrize("codes", [False, True], ids=["mirror", "hub"])
@pytest.mark.parametrize("weights", [WHOLE, SHARDED], ids=["whole", "sharded"])
@pytest.mark.ci
def test_a_model_is_fetched_once_with_its_weights_only_if_asked_and_then_opens_offline(hub, weights, codes):
    hub.files, hub.codes = DESCRIPTION | weights | UNWANTED, codes
    assert hub.find(weights=False) == DESCRIPTION
    assert hub.find() == hub.find(HF_HUB_OFFLINE="1") == DESCRIPTION | weights
    assert sorted(hub.sent) == sorted(DESCRIPTION | weights)


def test_a_file_that_is_refused_is_not_taken_for_absent_nor_is_half_a_download_for_whole(hub):
    hub.refused = ["generation_config.json"]
    assert "403" in (said := hub.find()) and "generation_config.json" in said
    assert "offline mode" in hub.find(weights=False, HF_HUB_OFFLINE="1")
    hub.refused = ()
    assert hub.find() == DESCRIPTION | WHOLE


def test_a_new_commit_is_not_mixed_with_the_old_which_serves_while_the_hub_fails(hub):
    assert hub.find() == DESCRIPTION | WHOLE
    hub.commit, hub.files = "b" * 40, {"config.json": "{}", "tokenizer.json": "others"} | SHARDED
    hub.refused = list(hub.files)
    assert hub.find() == DESCRIPTION | WHOLE
    hub.refused = ()
    assert hub.find() == hub.files


@pytest.mark.parametrize("codes", [False, True], ids=["mirror", "hub"])
def test_offline_the_files_that_the_cache_knows_nothing_of_are_named(hub, codes, capfd, tmp_path):
    hub.codes = codes
    assert hub.find() == DESCRIPTION | WHOLE
    next(tmp_path.rglob("generation_config.json")).unlink()
    assert "generation_config.json" not in capfd.readouterr().err
    assert "generation_config.json" not in hub.find(HF_HUB_OFFLINE="1")
    assert "generation_config.json" in (said := capfd.readouterr().err)
    assert ("vocab.json" in said) != codes and "tokenizer.json" not in said


def test_a_mirror_that_serves_no_commit_by_name_gives_no_model_without_files(hub):
    hub.pinned = False
    assert f"{hub.commit}/config.json" in hub.find(weights=False)


@pytest.mark.parametrize("lost", ["config.json", "last.safetensors"])
def test_a_file_that_must_exist_is_named(hub, lost):
    hub.files = {name: content for name, content in (DESCRIPTION | SHARDED).items() if name != lost}
    assert "404" in (said := hub.find()) and lost in said and said.startswith("model.path: owner/model")
