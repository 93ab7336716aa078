"""Stands in for the routes of the Hugging Face hub that the real client needs for an upload."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.server.route(self.path.partition("?")[0], body)
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    """One repository, lab/model. As on the hub, weights go through Git LFS."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.objects, self.full = None, {}, {}, False

    def route(self, path, body):
        if path == "/api/repos/create":
            exists, asked = self.private is not None, json.loads(body)
            self.private = self.private if exists else asked["visibility"] == "private"
            return 409 if exists else 200, {"url": f"{self.url}/lab/model"}
        if path.startswith("/lfs/"):
            self.objects[path.removeprefix("/lfs/")] = body
        elif path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{self.url}/lfs/{each['oid']}"}}
            return 200, {"objects": objects}
        elif "/preupload/" in path:
            files = json.loads(body)["files"]
            for file in files:
                mode = "lfs" if file["path"].endswith(".safetensors") else "regular"
                file |= {"uploadMode": mode, "shouldIgnore": False}
            return 200, {"files": files}
        elif "/tree/" in path:
            return 200, [{"type": "file", "path": at, "size": 1, "oid": "0"} for at in self.files]
        elif "/commit/" in path:
            return (403, {"error": "no room"}) if self.full else self._commit(body)
        return 200, {"id": "lab/model", "private": self.private}

    def _commit(self, body):
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                self.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                self.files[value["path"]] = self.objects[value["oid"]]
            elif kind == "deletedFile":
                del self.files[value["path"]]
        return 200, {"commitUrl": f"{self.url}/lab/model/commit/{'0' * 40}", "commitOid": "0" * 40}


@contextmanager
def serving_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
