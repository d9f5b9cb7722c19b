"""The sockets between rank 0 and each other rank. They carry calls and results, and reveal a death."""

import io
import json
import os
import pickle
import secrets
import select
import socket
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, Pipe
from typing import Any

import torch.distributed as dist

# A node that loses power closes nothing. These notice it after 20 s of silence.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}


def spawn(rank: int, num_threads: int) -> tuple[subprocess.Popen[bytes], Connection]:
    """Start a rank on this node, by module name so that the user's script is not run again."""
    link, far_end = Pipe()
    env = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONSAFEPATH": "1",
        "OMP_NUM_THREADS": str(num_threads),
    }
    with far_end:
        process = subprocess.Popen(
            [sys.executable, "-m", "nano_npu.workers.worker", str(rank), str(far_end.fileno())],
            pass_fds=[far_end.fileno()],
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
        )
    return process, link


def torchrun_rank(tp_size: int) -> int | None:
    """This process's rank, if torchrun started it."""
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        return None
    if (size := os.environ["WORLD_SIZE"]) != str(tp_size):
        raise ValueError(
            f"torchrun started {size} processes (WORLD_SIZE) but tp_size={tp_size}; "
            "tp_size counts the devices of all the nodes, so make the two equal"
        )
    return int(os.environ["RANK"])


def accept_ranks(store: dist.Store, count: int) -> list[Connection]:
    """Under torchrun, rank 0 listens on a free port until ranks 1 to `count` have connected."""
    one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
    host, key = "127.0.0.1" if one_node else os.environ["MASTER_ADDR"], secrets.token_hex()
    links: dict[int, Connection] = {}
    with Listener((host, 0), backlog=count, authkey=key.encode()) as listener:
        store.set("address", json.dumps([host, listener.address[1], key]))
        while len(links) < count:
            try:
                link = listener.accept()
            except (AuthenticationError, EOFError, ConnectionError):  # not one of ours
                continue
            links[link.recv()] = _tuned(link)
    return [links[rank] for rank in sorted(links)]


def reach_first_rank(store: dist.Store, rank: int) -> Connection:
    host, port, key = json.loads(store.get("address"))
    link = _tuned(Client((host, port), authkey=key.encode()))
    link.send(rank)
    return link


def _tuned(link: Connection) -> Connection:
    with socket.socket(fileno=os.dup(link.fileno())) as tcp:
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _KEEPALIVE.keys() & vars(socket):
            tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
    return link


class _AnotherRank(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__":
            raise pickle.UnpicklingError(f"{name} is defined in the main script")
        return super().find_class(module, name)


def check_portable(name: str, value: Any) -> None:
    """Refuse now what would stop the engine when it is sent in a step."""
    try:
        _AnotherRank(io.BytesIO(pickle.dumps(value))).load()
    except Exception as error:  # an object's own pickling may raise anything
        raise ValueError(
            f"{name} cannot be sent to the other ranks ({error}); use plain data, or classes defined at "
            "the top level of a module other than the main script"
        ) from None


def first_closed(descriptors: Sequence[int], timeout: float) -> int | None:
    """The index of a link whose far end closes within `timeout` seconds. Nothing is read."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, getattr(select, "POLLRDHUP", select.POLLHUP))
    return next((descriptors.index(descriptor) for descriptor, _ in poll.poll(1000 * timeout)), None)
