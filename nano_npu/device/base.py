"""`Device`, the base class for every chip, and a port's interfaces. The defaults work wherever torch does."""

import gc
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nano_npu import operators
from nano_npu.config import EngineError
from nano_npu.device.fallbacks import OperatorTable, check_operator_names
from nano_npu.device.host_memory import free_host_memory
from nano_npu.operators import limits
from nano_npu.operators.common import Checked, TorchLimits

GIB = 2**30
_MODEST_CACHE = 2 * GIB
_NOISE_SIZE = 2**21  # Gumbel noise is made in advance, up to about this many values
_NOISE_STEPS = 16  # and for at most this many steps


# What a port passes to `Device`. The names are those of `torch_npu` and `torch.npu`, so both modules fit.


class Operators(Protocol):
    """A function for each name in `nano_npu.operators`, with the signature of its definition there."""

    def __getattr__(self, name: str) -> Callable[..., Any]: ...


class Event(Protocol):
    """A point in the device's queue of work."""

    def record(self) -> None: ...

    def synchronize(self) -> None:
        """Wait for the work that was queued before the last `record`."""


class Runtime(Protocol):
    """The device's queue and memory, as in `torch.cuda`. A device in host memory needs only the queue."""

    def Event(self) -> Event: ...

    def synchronize(self) -> None: ...

    def empty_cache(self) -> None: ...

    def mem_get_info(self) -> tuple[int, int]:
        """Return the free and the total bytes."""


class Graph(Protocol):
    """Recorded launches, which replay on the same buffers."""

    def replay(self) -> None: ...

    def update(self, cpu_update_input: list[dict[str, list[int]]]) -> None:
        """Give each attention call of the running replay its lengths. Call it after every `replay`."""


class Graphs(Protocol):
    """How graphs are made. A device without them runs every step eagerly."""

    def NPUGraph(self) -> Graph: ...

    def graph_pool_handle(self) -> Any:
        """Return a memory pool for several graphs to share."""

    def graph(self, graph: Any, /, *, pool: Any, auto_dispatch_capture: bool) -> AbstractContextManager[Any]:
        """Record into `graph`. With `auto_dispatch_capture`, its attention calls wait for `update`."""


@dataclass(frozen=True)
class DeviceOptions:
    """The options with which one rank opens its device."""

    dtype: str = "auto"
    model_dtype: str = "bfloat16"  # the checkpoint's
    index: int = 0  # among this node's devices
    seed: int = 0
    fallback_ops: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_operator_names(self.fallback_ops)

    @property
    def card_dtype(self) -> torch.dtype:
        """On a card, `auto` means 16 bits."""
        if self.dtype != "auto":
            return getattr(torch, self.dtype)
        return torch.float16 if self.model_dtype == "float16" else torch.bfloat16

    @property
    def checks_calls(self) -> bool:
        """Whether to check each operator call against Ascend's limits."""
        return os.environ.get("NANO_NPU_CHECK") == "1"


class Download:
    """An asynchronous copy of some tensors to the host."""

    def __init__(self, device: "Device", kinds: list[tuple[torch.Size, torch.dtype]]) -> None:
        self.device = device
        self.kinds = kinds
        self.copies = [device.staging(*kind) for kind in kinds]
        self.done = device.new_event()
        self.is_read = False

    def start(self, tensors: Sequence[Tensor]) -> None:
        for copy, tensor in zip(self.copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        self.done.record()
        self.is_read = False

    def wait(self) -> list[Any]:
        """Return the values of each tensor, as lists. Call it once: the buffers may then be reused."""
        self.device.wait(self.done)
        self.is_read = True
        return [copy.tolist() for copy in self.copies]


class Device:
    """Ascend's operators on some chip, and the few things around them.

    A port is a subclass whose constructor takes a `DeviceOptions` alone.
    """

    name: str  # for logs and reports
    backend = "gloo"  # for torch.distributed; it must serve host tensors too
    limited = False  # whether Ascend's limits apply
    chip = limits.A2  # selects the limits, and MC2's arguments
    is_before_cann_9 = False  # such releases have stricter limits
    has_mc2 = False  # whether its MC2 operators are kernels, and so worth using by default
    holds_values = True  # false in a dry run, whose tensors have only shapes
    default_max_num_seqs = 256
    default_max_num_tokens = 8192
    torch_limits: AbstractContextManager[Any] = nullcontext()  # inside it, plain torch's calls are checked
    profiler: Any = torch.profiler
    profile_options: dict[str, Any] = {}  # noqa: RUF012
    profile_file = "*.json"  # what a complete profile has, after its name

    def __init__(
        self,
        options: DeviceOptions,
        where: torch.device,
        *,
        kernels: object = operators,
        runtime: Runtime | None = None,
        graphs: Graphs | None = None,
    ) -> None:
        """`kernels` has the operators as attributes. Any that it lacks run as their definitions."""
        self.where = where
        self.runtime = runtime or cast(Runtime, torch.get_device_module(where))
        self.graphs = graphs
        self.capturing = False
        self.seconds_waited = 0.0
        self.downloads: deque[Download] = deque(maxlen=2)  # the latest: of samples, and of drafts

        self.dtype = options.card_dtype  # of activations
        self.cache_dtype = self.dtype
        self.weight_dtype: torch.dtype | None = self.dtype  # None keeps matrices as they are stored
        self.converted_dtype = options.card_dtype  # for matrices stored in a dtype that the device lacks

        self.table = OperatorTable(kernels, options.fallback_ops, self.known_missing(), self.unpack)
        self.ops: Operators = self.table
        if self.limited and options.checks_calls:
            self.check_every_call()

        self.generator = self.seeded(options.seed)
        self.row_generator = self.seeded(0)  # seeded again for each row that has its own seed
        self.spare_noise: list[Tensor] = []
        # Fused attention uses this one causal mask for every length. A 1 hides a key.
        self.causal_mask = torch.ones(2048, 2048, dtype=torch.int8).triu_(1).to(where)

    # Operators

    def known_missing(self) -> dict[str, str]:
        """Return the operators that `kernels` has but the installed software cannot run, with the reasons."""
        return {}

    def check_every_call(self) -> None:
        # Indices can be checked only where they have values, which a null device may lack.
        has_values = self.holds_values and torch.ones(1, device=self.where).item() == 1
        self.ops = Checked(self.table, lambda: has_values and not self.capturing)
        self.torch_limits = TorchLimits(self.is_before_cann_9)

    def pack(self, weight: Tensor, operator: str, int8_inputs: bool = False) -> Any:
        """Return `weight`, of any strides, in the layout that `operator` reads fastest. The result is opaque.

        For an operator in `self.table.defined` it must stay a plain tensor.
        """
        return weight.contiguous()

    def pack_scales(self, scales: Tensor) -> Any:
        """Like `pack`, for the scales or offsets of `npu_weight_quant_batchmatmul`, [G, N] or [N]."""
        return scales

    def unpack(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in the plain layout, for a definition. `bench.py check` passes packed weights."""
        return tensor

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`, for a weight packed for "linear"."""
        return torch.nn.functional.linear(x, weight, bias)

    def argmax(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's largest value and its index."""
        return x.max(-1)

    def top_p(self, logits: Tensor, p: Tensor) -> Tensor:
        """Keep each row's likeliest tokens until their probability reaches `p` [rows, 1]. Others become -inf.

        `npu_top_k_top_p` would take tens of milliseconds for a row that keeps the whole vocabulary.
        """
        ascending = logits.sort(1).values
        num_dropped = (ascending.softmax(1).cumsum(1) <= 1 - p).sum(1, keepdim=True)
        least_kept = ascending.gather(1, num_dropped.clamp_(max=logits.shape[1] - 1))
        return logits.masked_fill_(logits < least_kept, -torch.inf)

    def seeded(self, seed: int) -> torch.Generator | None:
        return torch.Generator(self.where).manual_seed(seed)

    def gumbel(self, shape: Sequence[int], seeds: dict[int, int]) -> Tensor:
        """Return Gumbel noise. A row with an entry in `seeds` depends only on that seed."""
        if seeds:
            return self._new_gumbel(shape, seeds)
        # Noise takes five launches, whatever its size. So a small batch gets several steps' noise at once.
        if not self.spare_noise or self.spare_noise[-1].shape != tuple(shape):
            num_steps = min(math.ceil(_NOISE_SIZE / math.prod(shape)), _NOISE_STEPS)
            self.spare_noise = list(self._new_gumbel((num_steps, *shape), {}))
        return self.spare_noise.pop()

    def _new_gumbel(self, shape: Sequence[int], seeds: dict[int, int]) -> Tensor:
        assert self.row_generator
        bounds = (2.0**-30, 1 - 2.0**-24)  # 0 and 1 would give infinite noise
        uniform = torch.empty(shape, device=self.where).uniform_(*bounds, generator=self.generator)
        for row, seed in seeds.items():
            uniform[row].uniform_(*bounds, generator=self.row_generator.manual_seed(seed))
        return uniform.log_().neg_().log_().neg_()

    # Tensors

    @property
    def has_own_memory(self) -> bool:
        return self.where.type not in ("cpu", "meta")

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return `tensor` on the device, contiguous. It is copied only if necessary."""
        return tensor.contiguous().to(self.where, dtype)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.where)

    def staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return host memory that can be copied to and from the device without blocking."""
        # The allocator reuses a pinned buffer only once the copies queued on it are done.
        return torch.empty(shape, dtype=dtype, pin_memory=self.has_own_memory)

    def new_event(self) -> Event:
        return self.runtime.Event()

    def wait(self, event: Event) -> None:
        """Block until the device has reached `event`, and count the time for `--trace`."""
        start = time.perf_counter()
        event.synchronize()
        self.seconds_waited += time.perf_counter() - start

    def upload(self, array: np.ndarray) -> Tensor:
        """Start copying `array` to a new tensor. The array may be changed as soon as this returns."""
        return self._staged(array).to(self.where, non_blocking=True)

    def upload_into(self, target: Tensor, array: np.ndarray) -> None:
        target.copy_(self._staged(array), non_blocking=True)

    def _staged(self, array: np.ndarray) -> Tensor:
        values = torch.from_numpy(array)
        return self.staging(values.shape, values.dtype).copy_(values)

    def download(self, tensors: Sequence[Tensor]) -> Download:
        """Start copying to the host. Most steps repeat the shapes, so the last buffers are reused."""
        kinds = [(x.shape, x.dtype) for x in tensors]
        for download in self.downloads:
            if download.is_read and download.kinds == kinds:
                break
        else:
            download = Download(self, kinds)
            self.downloads.append(download)
        download.start(tensors)
        return download

    # Memory

    def cache_budget(self, utilization: float, wanted: int, profile_run: Callable[[], Any]) -> int:
        """Size the cache in bytes. `wanted` is what the options need; `profile_run` runs the largest step."""
        if not self.has_own_memory:
            num_ranks = dist.get_world_size() if dist.is_initialized() else 1
            return modest_cache(wanted, int(free_host_memory(num_ranks) * utilization))
        # The allocator keeps what the profile run used, so activations, graphs and communicators all count.
        self.release_memory()
        held = profile_run()
        self.runtime.synchronize()
        free, total = self.runtime.mem_get_info()
        del held
        return int(free - (1 - utilization) * total)

    def release_memory(self) -> None:
        """Return the memory of freed tensors to the system."""
        if self.has_own_memory:
            gc.collect()
            self.runtime.synchronize()
            self.runtime.empty_cache()

    # Ranks

    def new_communicator(self, buffer_mib: int) -> tuple[str, Any]:
        """Make a group of all the ranks for MC2. Returns its name and handle. Every rank must call this."""
        group = dist.new_group()
        return group.group_name, group

    # Graphs

    @contextmanager
    def warm_up(self) -> Iterator[None]:
        """Wrap the run before a capture, whose results are unused. That run may raise `CannotCapture`."""
        self.table.warming_up = True
        try:
            yield
        finally:
            self.table.warming_up = False

    @contextmanager
    def capture(self, graph: Graph, pool: Any, updatable: bool) -> Iterator[None]:
        """With `updatable`, each attention call is recorded so that `graph.update` can reissue it."""
        assert self.graphs
        self.capturing = True
        try:
            with self.graphs.graph(graph, pool=pool, auto_dispatch_capture=updatable):
                yield
        finally:
            self.capturing = False

    def prepare_update(self, lengths: list[dict[str, list[int]]]) -> list[Any]:
        """Return each attention call's lengths in the form that `Graph.update` reads fastest."""
        return lengths

    def max_piecewise_sizes(self, num_pieces: int, num_communicators: int) -> int | None:
        """Return how many sizes of piecewise graph the device can hold, or None for no limit."""
        return limits.max_piecewise_sizes(num_pieces, num_communicators) if self.limited else None

    # Reports

    @contextmanager
    def profile(self, folder: str) -> Iterator[None]:
        """Trace the host and the device while the context is open, and write the trace into `folder`."""
        try:
            os.makedirs(folder, exist_ok=True)  # now, and not after a long run
        except OSError as error:
            raise EngineError(f"cannot write a profile: {error}") from error
        name = f"{os.getpid()}-{time.time_ns()}"
        write = self.profiler.tensorboard_trace_handler(folder, name)
        with self.profiler.profile(on_trace_ready=write, **self.profile_options):
            yield
        if not any(Path(folder).glob(name + self.profile_file)):  # the profilers only log their errors
            raise EngineError(f"no profile was written to {folder}; see the profiler's messages in the log")

    def versions(self) -> dict[str, str]:
        """Return the versions of the software below torch, for a bug report."""
        return {}


def modest_cache(wanted: int, available: int) -> int:
    """Size a cache in host memory. That memory is shared, so stay small unless the options need more."""
    return min(max(wanted, _MODEST_CACHE), available)
