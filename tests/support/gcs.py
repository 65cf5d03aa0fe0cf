"""A stand-in for Google Cloud Storage's JSON API, with one bucket in memory.

Like the real one it has whole objects only, with no append, rename or folder, and it honours generation preconditions.
It has no copy either. Its clock is its own, years from the machine's.
"""

import base64
import contextlib
import hashlib
import http.server
import itertools
import json
import re
import threading
import time
from datetime import UTC, datetime
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

from tests.support.loopback import on_loopback
from tests.support.offline import check_offline

BUCKET = "bucket"
_PAGE = 7  # Small, so that clients have to turn pages.
_ROUTE = re.compile(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)")


class Gcs:
    def __init__(self):
        self.objects = {}  # A name's content and description.
        self.requests = []  # Methods and names. A download counts as READ.
        self.clock_offset = -1e8
        self.fault = lambda method, name: None  # Or a status to fail with, or "lost" to act but answer 503.
        self._generations, self._uploads, self._mutex = itertools.count(10**15), {}, threading.RLock()

    def put(self, name, data, metadata=None):
        now = datetime.fromtimestamp(time.time() + self.clock_offset, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"
        with self._mutex:
            description = {
                "kind": "storage#object",
                "bucket": BUCKET,
                "name": name,
                "size": str(len(data)),
                "generation": str(next(self._generations)),
                "metageneration": "1",
                "timeCreated": now,
                "updated": now,
                "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
                "crc32c": base64.b64encode(google_crc32c.Checksum(data).digest()).decode(),
                "metadata": metadata or {},
            }
            self.objects[name] = data, description
        return description

    def files(self, folder):
        with self._mutex:
            found = {name: data for name, (data, _) in self.objects.items() if name.startswith(f"{folder}/")}
        return {name.removeprefix(f"{folder}/"): data for name, data in found.items()}

    def answer(self, method, url, headers, body):
        """A status, a body as JSON or bytes, and headers."""
        parts = urlsplit(url)
        query, route = dict(parse_qsl(parts.query)), _ROUTE.fullmatch(parts.path)
        if not route or route[2] != BUCKET:
            return _error(404)
        if not route[3]:
            return _error(403)  # The role that the manual asks for reaches objects, but not the bucket itself.
        name, fields = unquote(route[4]) or query.get("name", ""), {}
        with self._mutex:
            if "upload_id" in query:
                query, fields, received = self._uploads[query["upload_id"]]
                start, total = re.match(r"bytes (\d+|\*).*/(\d+|\*)", headers["Content-Range"]).groups()
                if start != "*":
                    received[int(start) :] = body
                if total != str(len(received)):
                    return 308, b"", {"Range": f"bytes=0-{len(received) - 1}"} if received else {}
                method, body = "POST", bytes(received)
            elif query.get("uploadType") == "resumable":
                key = str(len(self._uploads))
                self._uploads[key] = query, json.loads(body or "{}"), bytearray()
                return 200, b"", {"Location": f"http://{headers['Host']}{parts.path}?upload_id={key}"}
            elif query.get("uploadType") == "multipart":
                fields, body = _split_multipart(headers["Content-Type"], body)
            name = fields.get("name") or query.get("name") or name
            method = "READ" if query.get("alt") == "media" else method
            self.requests.append((method, name))
            if (fault := self.fault(method, name)) not in (None, "lost"):
                return _error(fault)
            result = self._act(method, name, query, headers, body, fields) if name else self._list(query)
            return _error(503) if fault else result

    def _act(self, method, name, query, headers, body, fields):
        data, description = self.objects.get(name, (None, {"generation": "0"}))
        generation = description["generation"]
        if method != "POST" and (data is None or query.get("generation", generation) != generation):
            return _error(404)
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412)
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if method == "POST" and "uploadType" in query:
            return 200, self.put(name, body, fields.get("metadata")), {}
        if method == "DELETE":
            del self.objects[name]
            return 204, b"", {}
        if method != "READ":
            return (200, description, {}) if method == "GET" else _error(400)
        more = {"x-goog-generation": generation, "x-goog-metageneration": "1"}
        if not (wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", headers.get("Range", ""))):
            return 200, data, more | {"x-goog-hash": f"crc32c={description['crc32c']},md5={description['md5Hash']}"}
        first, last = wanted.groups()
        start = int(first) if first else max(len(data) - int(last), 0)
        part = data[start : int(last) + 1 if first and last else None]
        more["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return (206, part, more) if part else _error(416)

    def _list(self, query):
        prefix, entries = query.get("prefix", ""), {}
        for name, (_, description) in self.objects.items():
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                entries |= {f"{prefix}{head}/": None} if slash and query.get("delimiter") else {name: description}
        names = sorted(name for name in entries if name > query.get("pageToken", ""))
        page = names[: min(int(query.get("maxResults", _PAGE)), _PAGE)]
        listing = {
            "kind": "storage#objects",
            "items": [entries[name] for name in page if entries[name]],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": page[-1] if len(page) < len(names) else None,
        }
        return 200, {key: value for key, value in listing.items() if value}, {}


def _error(status):
    return status, {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}, {}


def _split_multipart(content_type, body):
    boundary = b"--" + content_type.partition("boundary=")[2].strip('"').encode()
    # gcsfs ends its lines with a bare line feed.
    newline = b"\r\n" if body.lstrip().startswith(boundary + b"\r") else b"\n"
    fields, data = (part.partition(newline * 2)[2].removesuffix(newline) for part in body.split(boundary)[1:3])
    return json.loads(fields), data


@contextlib.contextmanager
def serving_gcs():
    """Yields the stand-in, and the environment variables that lead clients to it."""
    check_offline()
    gcs = Gcs()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle_one_request(self):
            try:
                super().handle_one_request()
            except ConnectionError:  # The client was killed.
                self.close_connection = True

        def respond(self):
            body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
            if len(body) < length:
                raise ConnectionError
            status, content, headers = gcs.answer(self.command, self.path, self.headers, body)
            if isinstance(content, dict):
                content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_DELETE = respond

        def log_message(self, *arguments):
            pass

    with on_loopback(Handler) as url:
        yield (
            gcs,
            {"STORAGE_EMULATOR_HOST": url, "TENSORSTORE_GCS_HTTP_URL": url, "TENSORSTORE_GCS_HTTP_VERSION": "1.1"},
        )
