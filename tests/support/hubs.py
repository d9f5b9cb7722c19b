"""A server on loopback that answers as the Hugging Face Hub and as ModelScope, for one repository."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.serving import ROOT

NAME = "made/up"


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            commit, data = self.answer()
        except KeyError:
            self.send_error(404)
            return
        if not isinstance(data, bytes):
            data = json.dumps(data).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def files(self, revision):
        """The commit that a branch or commit stands for, and its files."""
        by_commit = {commit_of(name): folder for name, folder in self.server.branches.items()}
        commit = revision if revision in by_commit else commit_of(revision)
        folder = by_commit[commit]
        paths = [path for path in folder.rglob("*") if path.is_file()]
        return commit, {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def answer(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        if path.startswith(f"/api/v1/models/{NAME}/repo"):
            return self.answer_as_modelscope(parse_qs(url.query))
        if match := re.fullmatch(f"/{NAME}/resolve/([^/]+)/(.+)", path):
            commit, files = self.files(match[1])
            return commit, files[match[2]]
        if match := re.fullmatch(f"/api/models/{NAME}/tree/([^/]+)", path):
            commit, files = self.files(match[1])
            return commit, [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
        if match := re.fullmatch(f"/api/models/{NAME}(?:/revision/(.+))?", path):
            commit, files = self.files(match[1] or "main")
            return commit, {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        raise KeyError(path)

    def answer_as_modelscope(self, query):
        commit, files = self.files(query["Revision"][0])
        if "FilePath" in query:
            return commit, files[query["FilePath"][0]]
        listed = [
            {"Type": "blob", "Path": name, "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
            for name, data in files.items()
        ]
        return commit, {"Code": 200, "Success": True, "Data": {"Files": listed}}

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_hubs(branches, home):
    """Serves a folder for each branch. Gives the variables that point both clients at it alone."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.branches = branches
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield {
                "HF_ENDPOINT": url,
                "HF_HOME": str(home / "hf"),
                "HF_HUB_CACHE": str(home / "hf/hub"),
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_XET": "1",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "MODELSCOPE_ENDPOINT": url,
                "MODELSCOPE_HOME": str(home / "modelscope"),
                "MODELSCOPE_CACHE": str(home / "modelscope/cache"),
                "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # or it asks which cloud it is running in
                "NO_PROXY": "127.0.0.1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()


def run_python(code, variables):
    """The hubs' clients read their variables on import, so each setting needs a process. Gives its output."""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.strip()
