"""Records a scripted teacher who solves the tasks of own_task.py with its tool, under each training harness.

python docs/examples/own_teacher.py WORKDIR
"""

import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import hs_jax

Json = dict[str, Any]


def teach(messages: list[Json], tools: list[Json]) -> Json:
    """The next reply. A harness renames tools and parameters, so a tool is found by its description."""

    def call(description: str, argument: str) -> Json:
        tool = next(tool for tool in tools if tool["description"] == description)
        arguments = json.dumps({tool["parameters"]["required"][0]: argument})
        return {"content": "", "tool_calls": [{"function": {"name": tool["name"], "arguments": arguments}}]}

    results = [message["content"] for message in messages if message["role"] == "tool"]
    if messages[0]["role"] != "system" or len(results) == 2:  # hs-jax first checks the server with a bare question.
        return {"content": "Done."}
    if not results:
        return call("Read a word.", "draft.txt")
    word = re.findall(r"^[a-z]+$", results[0], re.MULTILINE)[0]  # Some harnesses wrap the result in metadata.
    return call("Run bash.", f"echo {word} > memo.txt")


class Teacher(BaseHTTPRequestHandler):
    """The least of OpenAI's Chat Completions that hs-jax needs."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = teach(request["messages"], [tool["function"] for tool in request["tools"]])
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant"} | reply}]}).encode())


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Teacher)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    config = hs_jax.load_config(str(Path(__file__).with_name("own_task.py")), {"rollout.concurrency": 4})
    config.endpoint.url, config.endpoint.model = f"http://127.0.0.1:{server.server_port}", "teacher"
    config.eval.tasks, config.harnesses.heldout = config.tasks.train, config.harnesses.train
    config.harnesses.wording = "terse"  # The only one that nano knows.
    print("The teacher's score:", hs_jax.evaluate(config, sys.argv[1])["pass_at_1"]["value"])
