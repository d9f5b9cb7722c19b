"""The sockets between rank 0 and each other rank. They carry calls and results, and reveal a crash."""

import io
import os
import pickle
import secrets
import select
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Pipe, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nano_npu.workers.process import CLUSTER_KEY, start_process

# A node that loses power does not close its sockets. These settings detect that after 20 s of silence.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}


def spawn(rank: int, num_threads: int) -> tuple[subprocess.Popen[bytes], Connection]:
    """Start a rank on this node."""
    channel, far_end = Pipe()
    with far_end:
        descriptor = far_end.fileno()
        env = {"OMP_NUM_THREADS": str(num_threads)}
        process = start_process("nano_npu.workers", rank, descriptor, descriptors=[descriptor], env=env)
    return process, channel


def is_one_node() -> bool:
    """Return whether torchrun has started all the ranks on this node."""
    return os.getenv("GROUP_WORLD_SIZE") == "1"


def accept_ranks(store: dist.Store, count: int) -> list[Connection]:
    """Under torchrun, rank 0 listens on a free port until ranks 1 to `count` have connected.

    Anyone can read and write torchrun's store, so it carries only the port, and neither the host nor the key.
    """
    key = _key(rank=0)
    channels: dict[int, Connection] = {}

    def admit(channel: Connection) -> None:
        with suppress(AuthenticationError, EOFError, OSError):  # not one of ours
            deliver_challenge(channel, key)
            answer_challenge(channel, key)
            channels[channel.recv()] = _tuned(channel)

    with socket.create_server((_first_host(), 0)) as listener:
        listener.settimeout(0.1)
        store.set("port", str(listener.getsockname()[1]))
        while len(channels) < count:
            with suppress(OSError):
                channel = Connection(listener.accept()[0].detach())
                # Each connection has its own thread, so that a silent one delays no other.
                threading.Thread(target=admit, args=[channel], daemon=True).start()
    return [channels[rank] for rank in sorted(channels)]


def reach_first_rank(store: dist.Store, rank: int) -> Connection:
    port = int(store.get("port"))  # this waits for rank 0, so the key is ready afterwards
    try:
        channel = _tuned(Client((_first_host(), port), authkey=_key(rank)))
    except AuthenticationError:
        raise ValueError(f"{CLUSTER_KEY} differs from the first node's; give all the same one") from None
    channel.send(rank)
    return channel


def _first_host() -> str:
    return "127.0.0.1" if is_one_node() else os.environ["MASTER_ADDR"]


def _key(rank: int) -> bytes:
    """Return the secret that both ends of a channel must know. A channel's messages can run code."""
    if key := os.getenv(CLUSTER_KEY):
        return key.encode()
    # On one node, rank 0 leaves a random key in torchrun's folder for this run, which is private to the user.
    path = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[1] / "key"
    if rank == 0:
        path.write_text(secrets.token_hex())
    return path.read_bytes()


def _tuned(channel: Connection) -> Connection:
    with socket.socket(fileno=os.dup(channel.fileno())) as tcp:
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _KEEPALIVE.keys() & vars(socket):
            tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
    return channel


class _AnotherRank(pickle.Unpickler):
    """An unpickler that loads only what a process with a different main script could load."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__":
            raise pickle.UnpicklingError(f"{name} is defined in the main script")
        return super().find_class(module, name)


def check_portable(name: str, value: Any) -> None:
    """Reject a value that cannot be sent to the other ranks. Sending it in a step would stop the engine."""
    try:
        _AnotherRank(io.BytesIO(pickle.dumps(value))).load()
    except Exception as error:  # an object's own pickling may raise anything
        raise ValueError(
            f"{name} cannot be sent to the other ranks ({error}); use plain data, or classes defined at "
            "the top level of a module other than the main script"
        ) from None


def first_closed(descriptors: Sequence[int], timeout: float) -> int | None:
    """Return the index of a channel whose other end closes within `timeout` seconds. Nothing is read."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, getattr(select, "POLLRDHUP", select.POLLHUP))
    events = poll.poll(1000 * timeout)
    return descriptors.index(events[0][0]) if events else None
