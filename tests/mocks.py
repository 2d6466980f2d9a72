"""Mock models, and a mock Hugging Face Hub on the loopback interface."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

import numpy as np

from uqnb.models import Completion


class FixedResponseModel:
    """Always generates `text`, and looks up a continuation's score in `logprobs`."""

    def __init__(self, text, logprobs=None):
        self.text, self.logprobs, self.prompts = text, logprobs, []

    def generate(self, prompts, *settings):
        self.prompts += prompts
        return [[Completion(self.text, -1.0)] for _ in prompts]

    def score(self, pairs, stop=None):
        return np.array([self.logprobs.get(text, -np.inf) if self.logprobs else -len(text) for _, text in pairs])


class FixedResponseChatModel(FixedResponseModel):
    def chat(self, message):
        return f"user\n{message}\nassistant\n"


class ScriptedModel:
    """Generates `samples`. After a hint, the fraction `copying` of the probability moves to the hint."""

    def __init__(self, samples, probabilities=None, copying=0.0):
        self.samples, self.copying, self.prompts = samples, copying, []
        self.probabilities = probabilities or {text.strip(): 1 / len(samples) for text in samples}

    def generate(self, prompts, max_new_tokens, stop, temperature=0.0, samples=1, seed=0):
        self.prompts += prompts
        texts = [text.partition(stop)[0] if stop else text for text in self.samples[:samples]]
        return [[Completion(f" {text}", 0.0) for text in texts] for _ in prompts]

    def score(self, pairs, stop=None):
        self.prompts += [prompt for prompt, _ in pairs]
        return np.log([self.get_probability(prompt.split("\n\n")[-1], text.strip(), stop) for prompt, text in pairs])

    def get_probability(self, prompt, text, stop):
        if "True or False" in prompt:
            return {"True": 0.3, "False": 0.1}[text]
        assert stop == "\n"
        hint = re.search(r"One answer to question Q is (.*)\.", prompt)
        copying = self.copying if hint else 0
        return (1 - copying) * self.probabilities[text] + (copying if hint and hint[1] == text else 1e-300)


def compute_digest(content):
    return hashlib.sha1(content).hexdigest()


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves DIRECTORY/OWNER/NAME/REVISION/FILE, for both models and data sets."""

    API_ROUTE = re.compile(r"/api/\w+/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+))?/?(.*)")
    FILE_ROUTE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url_path = unquote(urlsplit(self.path).path)
        if not (route := self.API_ROUTE.fullmatch(url_path) or self.FILE_ROUTE.fullmatch(url_path)):
            return self.send_body(404)
        name, action, revision, filename = route.groups()
        if name.startswith("busy/") and filename.startswith(name.removeprefix("busy/")) and action == "resolve":
            return self.send_body(429)
        if name.startswith("gated/"):
            return self.send_body(401, Error_Code="GatedRepo")
        if not (revisions := {path.name: path for path in (self.server.directory / name).glob("*")}):
            return self.send_body(404, Error_Code="RepoNotFound")
        commits = {compute_digest(str(path).encode()): path for path in revisions.values()}
        if not (directory := (revisions | commits).get(revision or "main")):
            return self.send_body(404, Error_Code="RevisionNotFound")
        commit = compute_digest(str(directory).encode())
        files = {path.name: path.read_bytes() for path in directory.iterdir()}
        if filename and filename not in files:
            return self.send_body(404, Error_Code="EntryNotFound", Repo_Commit=commit)
        if action == "resolve":
            return self.send_body(200, files[filename], Repo_Commit=commit)
        entries = [
            {"type": "file", "path": path, "rfilename": path, "size": len(content), "oid": compute_digest(content)}
            for path, content in files.items()
        ]
        metadata = entries if action in ("tree", "paths-info") else {"id": name, "sha": commit, "siblings": entries}
        return self.send_body(200, json.dumps(metadata).encode())

    do_HEAD = do_POST = do_GET

    def send_body(self, status, body=b"", **extra_headers):
        self.send_response(status)
        headers = {f"X-{name.replace('_', '-')}": value for name, value in extra_headers.items()}
        for name, value in (headers | {"Content-Length": len(body), "ETag": f'"{compute_digest(body)}"'}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            is_truncated = "/cut/" in self.path and self.path.endswith(".parquet")
            self.wfile.write(body[: len(body) // 2] if is_truncated else body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_hub(directory, home):
    """Yield the environment variables that point a new process at the mock, and at a cache in `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.directory = directory
        Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": home,
            "HF_HUB_CACHE": home / "hub",
            "HF_HUB_OFFLINE": 0,
            "HF_UPDATE_DOWNLOAD_COUNTS": 0,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        server.shutdown()
