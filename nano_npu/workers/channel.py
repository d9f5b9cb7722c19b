"""The sockets between rank 0 and each other rank. They carry calls and results, and reveal a crash."""

import io
import json
import os
import pickle
import secrets
import select
import socket
import subprocess
from collections.abc import Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, Pipe
from typing import Any

import torch.distributed as dist

from nano_npu.workers.process import start_process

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


def accept_ranks(store: dist.Store, count: int) -> list[Connection]:
    """Under torchrun, rank 0 listens on a free port until ranks 1 to `count` have connected."""
    one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
    host = "127.0.0.1" if one_node else os.environ["MASTER_ADDR"]
    key = secrets.token_hex()
    channels: dict[int, Connection] = {}
    with Listener((host, 0), backlog=count, authkey=key.encode()) as listener:
        store.set("address", json.dumps([host, listener.address[1], key]))
        while len(channels) < count:
            try:
                channel = listener.accept()
            except (AuthenticationError, EOFError, ConnectionError):  # not one of ours
                continue
            channels[channel.recv()] = _tuned(channel)
    return [channels[rank] for rank in sorted(channels)]


def reach_first_rank(store: dist.Store, rank: int) -> Connection:
    host, port, key = json.loads(store.get("address"))
    channel = _tuned(Client((host, port), authkey=key.encode()))
    channel.send(rank)
    return channel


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
