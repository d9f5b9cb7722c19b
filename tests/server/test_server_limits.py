"""What one client can take from the others: memory, connections and workers."""

import json
import re
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from nano_npu.request import Logprob, SamplingParams, Update
from nano_npu.server import transport
from nano_npu.server.channel import PackedLogprobs
from nano_npu.server.transport import MIB, Account, ApiError, Budget
from tests.support import tiny
from tests.support.images import encoded
from tests.support.serving import serve, wait_for

COMPLETIONS = "/v1/completions"
SMALL = {"prompt": "Hi", "max_tokens": 1}
CLIENT_TIMEOUT = 4
OPEN_FILES = 400


# The budget


def status_of_charge(account, num_bytes):
    try:
        account.charge(num_bytes)
    except ApiError as error:
        return error.status
    return 200


def test_large_requests_leave_room_for_small_ones():
    budget = Budget(8)
    large, other, *small = (Account(budget) for _ in range(5))
    assert status_of_charge(large, 6 * MIB + 1) == 413
    assert status_of_charge(large, 6 * MIB) == 200
    assert status_of_charge(other, MIB + 1) == 429
    assert [status_of_charge(account, MIB) for account in small] == [200, 200, 429]
    for account in (large, other, *small):
        account.close()
    assert budget.used == 0


def test_an_admitted_request_is_ended_only_for_its_logprobs():
    account = Account(Budget(1))
    account.charge(MIB)
    update = Update(0, token_ids=[1])
    account.charge_output(update, SamplingParams())
    with pytest.raises(ApiError, match="fewer logprobs"):
        account.charge_output(update, SamplingParams(logprobs=0))
    account.close()
    account.charge_output(update, SamplingParams())  # it crossed the abort
    assert account.budget.used == 0


# JSON and logprobs


def test_values_are_counted_outside_strings_only():
    tricky = ['[{,:"' * 1000, "ends with \\", '\\",[', "北京"]
    assert transport.count_json_values(json.dumps({"a": tricky}).encode()) == 6


@pytest.mark.parametrize(("item", "limit"), [(b"{}", 500_000), (b'""', 500_000), (b"1", 5_000_000)])
def test_too_many_values_are_refused_before_parsing(item, limit):
    def array(count):
        return b"[" + (item + b",") * (count - 1) + item + b"]"

    assert transport.count_json_values(array(limit - 1)) >= limit - 1
    with pytest.raises(ApiError, match=f"over {limit:,}"):
        transport.count_json_values(array(limit + 1))


def test_a_worker_writes_the_same_json():
    content = {"text": "北京\u2028", "rows": [{7: -0.25, "none": None, "": []}] * 3000}
    with ThreadPoolExecutor(1) as worker:
        assert worker.submit(transport.event, content).result() == transport.event(content)
        assert json.loads(worker.submit(transport.json_response, content).result().body) == json.loads(
            json.dumps(content)
        )


def test_packed_logprobs_read_like_their_list():
    positions = [None, {7: Logprob(-0.1, 1), 3: Logprob(float("-inf"), 150_000)}, {2: Logprob(-2.5, 1)}]
    packed = PackedLogprobs(positions)
    assert repr(list(packed)) == repr(positions)  # the order of the tokens, and the types too
    assert packed[1:] == positions[1:]
    assert list(PackedLogprobs([None])) == [None]


# A real server


class HeldImage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.released.wait(60)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(encoded(tiny.image(8, 8)))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), HeldImage) as site:
        site.asked = []
        site.released = threading.Event()
        site.host = f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


def limit_open_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES // 4, OPEN_FILES))


@pytest.fixture(scope="module")
def server(site):
    flags = f"--enforce-eager --num-blocks 64 --max-request-memory-mib 64 --client-timeout {CLIENT_TIMEOUT}"
    flags += f" --allowed-media-domains {site.host}"
    with serve(tiny.build("qwen3_vl"), *flags.split(), preexec_fn=limit_open_files) as server:
        # The server closes idle connections sooner than httpx expects.
        server.http.headers["Connection"] = "close"
        yield server
        assert "Traceback" not in server.log


def connect(server, data=b""):
    address = urlsplit(server.url)
    connection = socket.socket()
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.connect((address.hostname, address.port))
    connection.sendall(data)
    return connection


def head(path, size):
    return f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {size}\r\n\r\n".encode()


def is_cut(connection):
    with suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def refusals(server):
    return re.findall(r"refused a request from 127.0.0.1 to (.*)", server.log)


def test_a_refusal_leaves_one_line_without_the_clients_text(server):
    before = len(refusals(server))
    server.http.post(COMPLETIONS, json=SMALL | {"temperature": "secret"})
    server.http.post(COMPLETIONS, json=SMALL | {"model": "secret"})
    server.http.get("/v1/models/secret")
    server.http.request("SECRET", "/secret")
    with connect(server, b"secret\r\n\r\n") as connection:
        assert b"400" in connection.recv(100)
    assert refusals(server)[before:] == [
        "/v1/completions: 400 invalid_request_error",
        "/v1/completions: 404 model_not_found",
        "/v1/models/{name:path}: 404 model_not_found",
        "no route: 404 invalid_request_error",
        "no route: 400 invalid_http",
    ]
    assert "secret" not in server.log.lower()


def test_quiet_clients_are_cut_and_their_memory_is_freed(server):
    large = json.dumps(SMALL).encode() + b" " * 4 * MIB  # two of them are above the budget

    def status_of_large():
        return server.http.post(COMPLETIONS, content=large).status_code

    with (
        connect(server) as silent,
        connect(server, b"POST /v1/comp") as half_a_head,
        connect(server, head(COMPLETIONS, 2 * len(large)) + large) as half_a_body,
    ):
        for _ in range(20):  # in as many turns of its event loop, the server reads all that has been sent
            server.http.get("/health")
        assert status_of_large() == 429
        assert server.http.post(COMPLETIONS, json=SMALL).status_code == 200
        assert all(map(is_cut, [silent, half_a_head, half_a_body]))
    wait_for(lambda: status_of_large() == 200)
    assert refusals(server).count("/v1/completions: 408 client_timeout") == 1


@pytest.mark.slow
def test_a_client_that_does_not_read_is_cut(server):
    body = json.dumps({"prompt": "\1" * 700_000, "return_token_strs": True}).encode()
    with connect(server, head("/tokenize", len(body)) + body):
        wait_for(lambda: "/tokenize: 408 client_timeout" in refusals(server))


@pytest.mark.slow
def test_a_client_that_reads_steadily_is_not_cut(server):
    body = json.dumps({"prompt": "\1" * 700_000, "return_token_strs": True}).encode()
    with connect(server, head("/tokenize", len(body)) + body) as connection:
        reply = HTTPResponse(connection)
        reply.begin()
        data = b""
        for _ in range(20):
            data += reply.read(2**16)
            time.sleep(CLIENT_TIMEOUT / 8)
        assert json.loads(data + reply.read())["count"] == 700_000


def test_idle_connections_make_way_for_new_ones(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in range(OPEN_FILES + 50)]
        assert server.http.get("/health").status_code == 200
        assert is_cut(connections[0])
    assert "Too many open files" not in server.log


def test_logprobs_are_charged_before_and_while_they_are_made(server):
    scoring = {"prompt": [[1] * 1000] * 8, "max_tokens": 1, "prompt_logprobs": 20}
    assert "--max-request-memory-mib" in server.http.post(COMPLETIONS, json=scoring).text
    writing = {"prompt": "Hi", "n": 64, "max_tokens": 2000, "ignore_eos": True, "logprobs": 20}
    stream = server.http.post(COMPLETIONS, json=writing | {"stream": True})
    assert stream.status_code == 200 and "request_too_large" in stream.text[-500:]
    assert server.wait_until_idle()["generation_tokens_total"] < 64 * 1000
    wait_for(lambda: refusals(server).count("/v1/completions: 413 request_too_large") == 2)


def test_a_large_reply_arrives_whole(server):
    prompts = [tiny.prompt(200, seed) for seed in range(4)]
    body = {"prompt": prompts, "echo": True, "max_tokens": 0, "logprobs": 20}
    reply = server.http.post(COMPLETIONS, json=body)
    assert len(reply.content) > 2**18
    assert [len(choice["logprobs"]["tokens"]) for choice in reply.json()["choices"]] == [200] * 4


def test_long_texts_are_refused_before_they_are_tokenised(server):
    assert server.http.post("/tokenize", json={"prompt": "a" * 40_000}).json()["count"] == 40_000
    assert "1048576 bytes" in server.http.post("/tokenize", json={"prompt": "北" * 400_000}).text
    error = server.http.post(COMPLETIONS, json={"prompt": "a" * MIB}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "which make over 32704 tokens" in error["message"]  # those of the first piece


def test_slow_downloads_hold_up_no_text(server, site):
    def chat(content):
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=body).status_code

    image = {"type": "image_url", "image_url": {"url": f"http://{site.host}/image"}}
    with ThreadPoolExecutor(5) as pool:
        slow = [pool.submit(chat, [image]) for _ in range(5)]
        wait_for(lambda: len(site.asked) == 5)
        assert chat("Hi") == 200
        assert not any(request.done() for request in slow)
        site.released.set()
        assert [request.result() for request in slow] == [200] * 5
