"""Several nodes: this process becomes torchrun, which runs the same command once for each local device."""

import os
import sys
import time
from collections.abc import Sequence
from math import inf

from nano_npu.config import EngineError
from nano_npu.other_engines import Nodes
from nano_npu.workers.process import Watchdog, check_cluster_key

_EXIT_TIME = 15  # seconds for the ranks to exit, after the open requests have ended


def run_node(nodes: Nodes, num_devices: int, drain_timeout: float, argv: Sequence[str]) -> int:
    """Run this node's ranks until they exit. `num_devices` counts the devices of all the nodes."""
    if not nodes.address:
        raise ValueError(
            "several nodes need the first node's address: "
            "give --dist-init-addr HOST:PORT, --master-addr HOST or --data-parallel-address HOST"
        )
    check_cluster_key()

    # These imports come late, because torch is slow to load.
    from torch.distributed import DistError
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), PYTHONSAFEPATH="1")  # the ranks import what we do
    # Otherwise torchrun kills the ranks 30 s after a SIGTERM. Older versions have no such setting.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", f"{drain_timeout + _EXIT_TIME:.0f}")
    torchrun_flags = [
        f"--nnodes={nodes.size}",
        f"--node-rank={nodes.rank}",
        f"--nproc-per-node={num_devices // nodes.size}",
        f"--rdzv-endpoint={nodes.address}",
    ]
    try:
        run(parse_args([*torchrun_flags, "--module", "--", "nano_npu", "serve", *argv]))
    except SignalException:  # torchrun has passed the signal on, and the ranks have exited
        pass
    except ChildFailedError:
        raise EngineError("a rank of this node has ended; the nodes' logs give the cause") from None
    except DistError as error:
        raise EngineError(f"the nodes could not meet at {nodes.address}: {error}") from None
    return 0


def exit_with_torchrun() -> None:
    """End this rank if torchrun is killed. Otherwise the rank would live on, and keep its device."""
    parent = os.getppid()

    def find_crash(wait: float) -> str | None:
        time.sleep(wait)
        return None if os.getppid() == parent else "torchrun has gone"

    Watchdog(inf, "", lambda: None, find_crash)
