"""Start the real server on a free loopback port: `with serve(folder, "--tp-size", 2) as server: ...`."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).resolve().parents[2]


def wait_for(condition, seconds=60):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)
    return value


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, process, log_path, model, api_key):
        self.process = process
        self.log_path = log_path
        self.model = model
        self.api_key = api_key

    @property
    def log(self):
        return self.log_path.read_text()

    @cached_property
    def url(self):
        """Waits until the server is ready."""

        def announced():
            assert self.process.poll() is None, f"the server has exited:\n{self.log}"
            return re.search(r"serving .* at (http://\S+)\n", self.log)

        return wait_for(announced, 240)[1]

    @cached_property
    def http(self):
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    @cached_property
    def client(self):
        import openai

        http = openai.DefaultHttpxClient(trust_env=False)
        key = self.api_key or "none"
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120, http_client=http
        )

    @property
    def http_process(self):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if "nano_npu.server" in child.cmdline())

    def metrics(self):
        """Each sample of /metrics, by its name without the prefix and with its labels, but the model's."""
        text = re.sub(r',?model_name="[^"]*"', "", self.http.get("/metrics").text).replace("{}", "")
        samples = re.findall(r"^nano_npu:(\S+) (\S+)$", text, re.MULTILINE)
        return {name: float(value) for name, value in samples}

    def wait_until_idle(self):
        """Returns the metrics once no sequence is queued and no block is held."""
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return wait_for(lambda: (now := self.metrics()) and not any(now[name] for name in gauges) and now)


@contextmanager
def serve(model, *flags, api_key=None, env=None, wait=True, preexec_fn=None):
    command = [sys.executable, ROOT / "serve.py", "--model", model, "--port", 0, *flags]
    command += ["--api-key", api_key] if api_key else []
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=log,
            stderr=log,
            env=os.environ | (env or {}),
            preexec_fn=preexec_fn,
        )
        try:
            server = Server(process, Path(log.name), str(model), api_key)
            if wait:
                server.http.get("/health").raise_for_status()
            yield server
        finally:
            process.kill()  # its HTTP process and its ranks end with it
            process.wait()
