"""A Chat Completions server on loopback. The official client's types check each request and make each answer."""

import contextlib
import http.server
import json

import pydantic
from openai.types.chat import ChatCompletion, ChatCompletionMessageParam, ChatCompletionToolUnionParam

from tests.support.loopback import on_loopback


def completion(content=None, calls=(), finish="stop", prompt_tokens=100):
    tool_calls = [{"id": "same", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls or None}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 1, "total_tokens": prompt_tokens + 1}
    choices = [{"index": 0, "finish_reason": finish, "message": message}]
    answer = ChatCompletion(id="c", object="chat.completion", created=0, model="m", choices=choices, usage=usage)
    return 200, answer.model_dump_json(), {}


def answer(message, finish="stop", **more):
    """For what the official types cannot say."""
    return 200, json.dumps({"choices": [{"message": message, "finish_reason": finish, **more}]}), {}


def error(status, message, **more):
    return status, json.dumps({"error": {"message": message, **more}}), {}


_MESSAGE, _TOOL = pydantic.TypeAdapter(ChatCompletionMessageParam), pydantic.TypeAdapter(ChatCompletionToolUnionParam)


@contextlib.contextmanager
def serving(answer):
    """`answer(body)` gives a status, a text and headers. Yields the URL and the list of requests."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            for message in body["messages"]:
                list(_MESSAGE.validate_python(message).get("tool_calls", []))  # Iterables are checked lazily.
            list(map(_TOOL.validate_python, body.get("tools", [])))
            requests.append(body | {"authorization": self.headers["Authorization"]})
            status, text, headers = answer(body) if self.path == "/v1/chat/completions" else (404, "no such path", {})
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    with on_loopback(Handler) as url:
        yield f"{url}/v1", requests
