"""As much of the Hugging Face Hub as its client needs to download and upload, on loopback."""

import base64
import hashlib
import json
import re
import shutil
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from vggzoo.models.layers import named_layers

TOKEN = "stand-in-token"
LICENCES = ("apache-2.0", "bsd-3-clause", "cc-by-4.0", "mit", "other", "unknown")


class StandInHub(ThreadingHTTPServer):
    """Keeps its files, and its clients' cache, in `folder`. With `truncating` set, large downloads stop half-way."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.store, self.home = folder / "store", folder / "home"
        self.store.mkdir(parents=True)
        self.history = {}  # repository -> commit -> file name -> path, the newest commit last
        self.private = set()
        self.requests = []
        self.truncating = False
        self.takes_ranges = True
        self.served = 0  # bytes of files
        self.refusals = []
        Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    @property
    def environment(self):
        """What makes another process use this Hub, with a cache of its own."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
        }

    def take_over(self, monkeypatch):
        """Be the Hub of this process, and of those that it starts."""
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        read_on_import = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": self.environment["HF_HUB_CACHE"],
            "HF_TOKEN_PATH": str(self.home / "token"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in read_on_import.items():
            monkeypatch.setattr(constants, name, value)

    def refuse(self, request, status, headers=(), message="No.", times=1):
        """Answer so to the next requests whose "METHOD path" holds `request`."""
        self.refusals += [(request, {"error": message}, status, None, dict(headers))] * times

    def files(self, repo):
        return next(reversed(self.history.get(repo, {}).values()), {})

    def commit(self, repo, files):
        """Serve `files`, a dict of names and paths, from where they lie."""
        history = self.history.setdefault(repo, {})
        commit = hashlib.sha1(f"{repo} {len(history)}".encode()).hexdigest()
        history[commit] = self.files(repo) | files
        return commit

    def commit_folder(self, repo, folder):
        return self.commit(repo, {path.name: path for path in folder.iterdir()})

    def commit_timm_vgg(self, repo, net_d):
        """Serve timm's own net of that name, with D's real layers where the names match, and identities elsewhere."""
        model, real = timm.create_model(repo.removeprefix("timm/"), device="meta"), named_layers(net_d)
        for name, layer in named_layers(model).items():
            if name in real:
                layer.load_state_dict(real[name].state_dict(), assign=True)
            elif name.startswith("conv"):
                torch.nn.init.dirac_(layer.to_empty(device="cpu").weight)
                torch.nn.init.zeros_(layer.bias)
            elif name.startswith("bn"):
                layer.to_empty(device="cpu").reset_parameters()
        file = self.store / repo.replace("/", "-")
        save_file(model.state_dict(), file)
        self.commit(repo, {"model.safetensors": file})

    def stop(self):
        """From now on, connections are refused."""
        self.shutdown()
        self.server_close()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.store.parent)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        self.server.requests.append(f"{self.command} {self.path}")

    def answer(self, content=None, status=200, error=None, headers=None):
        body = json.dumps(content or {}).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        if error:
            self.send_header("X-Error-Code", error)
        for name, value in ({"Content-Type": "application/json"} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refused(self):
        refusal = next((one for one in self.server.refusals if one[0] in f"{self.command} {self.path}"), None)
        if refusal:
            self.server.refusals.remove(refusal)
            self.answer(*refusal[1:])
        return refusal

    @property
    def signed_in(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_GET(self):
        if self.refused():
            return None
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        history = self.server.history.get(repo)
        if not history or (repo in self.server.private and not self.signed_in):
            return self.answer(status=401, error="RepoNotFound")
        commit = next(reversed(history)) if revision == "main" else revision
        if commit not in history:
            return self.answer(status=404, error="RevisionNotFound")
        if name not in history[commit]:
            return self.answer(status=404, error="EntryNotFound")
        path = history[commit][name]
        size = path.stat().st_size
        start, asked = 0, self.server.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        self.send_response(206 if asked else 200)
        if asked:
            start, last = int(asked[1]), min(int(asked[2]), size - 1)
            self.send_header("Content-Range", f"bytes {start}-{last}/{size}")
            size = last + 1 - start
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(bytes(path)).hexdigest()}"')
        if self.command == "GET" and self.server.truncating and size > 10_000:
            size //= 2
        self.send_header("Content-Length", size)
        self.end_headers()
        if self.command == "GET":
            self.server.served += size
            with path.open("rb") as file, suppress(ConnectionError):  # a client that wanted a range hangs up
                self.connection.sendfile(file, start, size)
        return None

    do_HEAD = do_GET

    def do_PUT(self):
        (self.server.store / self.path.rpartition("/")[2]).write_bytes(self.body())
        self.answer()

    def do_POST(self):
        body, hub, path = self.body(), self.server, self.path.partition("?")[0]
        if self.refused():
            return
        if not self.signed_in:
            self.answer({"error": "Invalid username or password."}, status=401)
        elif path == "/api/repos/create":
            self.create(json.loads(body))
        elif path == "/api/validate-yaml":
            listed = re.search("^license: (.*)$", json.loads(body)["content"], re.MULTILINE)[1] in LICENCES
            errors = [] if listed else [{"message": f'"license" must be one of [{", ".join(LICENCES)}]'}]
            self.answer({"errors": errors}, status=200 if listed else 400)
        elif "/preupload/" in path:
            files = [
                {
                    "path": file["path"],
                    "uploadMode": "lfs" if file["size"] > 10_000 else "regular",
                    "shouldIgnore": False,
                }
                for file in json.loads(body)["files"]
            ]
            self.answer({"files": files})
        elif path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            upload = [each | {"actions": {"upload": {"href": f"{hub.url}/lfs/{each['oid']}"}}} for each in objects]
            self.answer({"transfer": "basic", "objects": upload})
        elif "/commit/" in path:
            self.commit(path.removeprefix("/api/models/").partition("/commit/")[0], body)
        else:
            self.answer(status=404)

    def create(self, asked):
        hub, repo = self.server, f"{asked['organization']}/{asked['name']}"
        exists = repo in hub.history
        if not exists:
            hub.commit(repo, {})
            if asked.get("private") or asked.get("visibility") == "private":
                hub.private.add(repo)
        self.answer({"url": f"{hub.url}/{repo}"}, status=409 if exists else 200)

    def commit(self, repo, body):
        hub, files = self.server, {}
        for line in map(json.loads, body.splitlines()):
            file = line["value"]
            if line["key"] == "lfsFile":
                files[file["path"]] = hub.store / file["oid"]
            elif line["key"] == "file":
                content = base64.b64decode(file["content"])
                files[file["path"]] = hub.store / hashlib.sha256(content).hexdigest()
                files[file["path"]].write_bytes(content)
        commit = hub.commit(repo, files)
        self.answer({"commitOid": commit, "commitUrl": f"{hub.url}/{repo}/commit/{commit}"})
