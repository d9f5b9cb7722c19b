"""How tokens reach the ranks that hold their experts, and how the results come back.

all_gather.py is the method to read first: it serves every step, and is all that one device needs. mc2.py is
for decode over many devices and all_to_all.py for prefill. `device/exchange.py` chooses among them.
"""

from collections.abc import Callable

from nano_npu.batch import Batch
from nano_npu.device import Device
from nano_npu.device.exchange import ALL_GATHER, ALL_TO_ALL, MC2
from nano_npu.device.parallel import Parallel
from nano_npu.layers.token_dispatch.all_gather import AllGatherDispatcher
from nano_npu.layers.token_dispatch.all_to_all import AllToAllDispatcher
from nano_npu.layers.token_dispatch.base import Choices, ExpertGroups, LocalExperts, Router, TokenDispatcher
from nano_npu.layers.token_dispatch.mc2 import Mc2Dispatcher

__all__ = ["Choices", "ExpertGroups", "LocalExperts", "Router", "dispatcher_for"]

_DISPATCHERS: dict[str, Callable[[Device, Parallel, Batch], TokenDispatcher]] = {
    ALL_GATHER: AllGatherDispatcher,
    ALL_TO_ALL: AllToAllDispatcher,
    MC2: Mc2Dispatcher,
}


def dispatcher_for(batch: Batch, experts: LocalExperts) -> TokenDispatcher:
    """A step's layers share a dispatcher, so that its mask of the padding is made once."""
    exchange = experts.parallel.exchange
    method = exchange.method(batch.step, layer_suits_mc2=bool(exchange.mc2) and experts.are_alike)
    if method not in batch.shared:
        batch.shared[method] = _DISPATCHERS[method](experts.device, experts.parallel, batch)
    return batch.shared[method]
