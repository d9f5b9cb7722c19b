"""The one thing that differs between a card and a CPU. Nothing else asks which device it is on."""

import gc
import glob
import importlib.util
import logging
import os
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nano_npu.config import EngineError
from nano_npu.device import limits

logger = logging.getLogger(__name__)

GIB = 2**30
ASCEND_DEFAULTS = {
    "HCCL_OP_EXPANSION_MODE": "AIV",  # collectives on the vector cores: faster, and fewer streams per graph
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",  # less fragmentation
    "TASK_QUEUE_ENABLE": "1",  # launch from a second thread; 2 cannot capture graphs
}


class CannotCapture(Exception):
    """Raised in `Device.warm_up` by a call that no graph could hold. The message names it and says why."""


class Download:
    """Tensors on their way to the host."""

    def __init__(self, copies: Sequence[Tensor], done: Any) -> None:
        self.copies = copies
        self.done = done

    def wait(self) -> list[Any]:
        """The values of each tensor, as lists."""
        self.done.synchronize()
        return [copy.tolist() for copy in self.copies]


class Device:
    """Ascend's operators, and the few things around them that a port has to supply."""

    name: str
    backend: str  # for torch.distributed
    default_max_num_seqs: int
    default_max_num_tokens: int
    profiler: Any = torch.profiler
    holds_values = True

    def __init__(self, where: torch.device, ops: Any, runtime: Any, dtype: torch.dtype) -> None:
        self.where = where
        self.runtime = runtime  # what `torch.npu` is on a card: graphs, events, synchronize
        self.graphs: Any = runtime
        self.dtype = dtype  # of activations
        self.cache_dtype = dtype
        self.weight_dtype: torch.dtype | None = dtype  # None keeps matrices as they are stored
        self.capturing = False
        self.checked = os.environ.get("NANO_NPU_CHECK") == "1"
        self.limited = True  # whether the card's limits apply
        self.ops = ops
        if self.checked:  # indices can be checked only where they have values, which a null device may lack
            has_values = self.holds_values and torch.ones(1, device=where).item() == 1
            self.ops = limits.checked(ops, lambda: has_values and not self.capturing)
        # Fused attention indexes this one template by the causal diagonal, whatever the lengths. 1 hides.
        self.causal_mask = torch.ones(2048, 2048, dtype=torch.int8).triu_(1).to(where)

    def pack(self, weight: Tensor, operator: str, int8_inputs: bool = False) -> Any:
        """`weight`, of any strides, in the layout that `operator` reads fastest. The result is opaque."""
        return weight.contiguous()

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`, for a weight packed for "linear"."""
        return torch.nn.functional.linear(x, weight, bias)

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`tensor` on the device, contiguous. It is copied only if it has to be."""
        return tensor.contiguous().to(self.where, dtype)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.where)

    def seeded(self, seed: int) -> torch.Generator | None:
        return torch.Generator(self.where).manual_seed(seed)

    def staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Host memory that copies to and from the device without blocking."""
        return torch.empty(shape, dtype=dtype)

    def upload(self, array: np.ndarray) -> Tensor:
        values = torch.from_numpy(array)
        return self.staging(values.shape, values.dtype).copy_(values).to(self.where, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Download:
        """Start copying to the host."""
        copies = [self.staging(x.shape, x.dtype).copy_(x, non_blocking=True) for x in tensors]
        done = self.runtime.Event()
        done.record()
        return Download(copies, done)

    def gumbel(self, shape: Sequence[int], seeds: dict[int, int]) -> Tensor:
        """Gumbel noise. A row with an entry in `seeds` depends on that alone."""
        raise NotImplementedError

    def argmax(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's largest value and its index."""
        return x.max(-1)

    def warm_up(self) -> AbstractContextManager[Any]:
        """Around the run before a capture, whose values nobody reads."""
        return nullcontext()

    @contextmanager
    def capture(self, graph: Any, pool: Any, updatable: bool) -> Iterator[None]:
        """With `updatable`, torch_npu records each attention call so that `graph.update` can reissue it."""
        self.capturing = True
        try:
            with self.runtime.graph(graph, pool=pool, auto_dispatch_capture=updatable):
                yield
        except RuntimeError as error:
            if not limits.is_out_of_streams(error):
                raise
            raise EngineError(
                "the card ran out of streams for graphs; list fewer sizes in graph_bs_decode and "
                "graph_bs_prefill, or use graph_mode='full_decode_only'"
            ) from error
        finally:
            self.capturing = False

    def max_piecewise_sizes(self, num_pieces: int, num_communicators: int) -> int | None:
        """How many sizes of piecewise graph the device can hold. None is any number."""
        return limits.max_piecewise_sizes(num_pieces, num_communicators) if self.limited else None

    def profile(self, folder: str) -> AbstractContextManager[Any]:
        """Trace the host and the device while the context is open, and write the trace into `folder`."""
        return self.profiler.profile(on_trace_ready=self.profiler.tensorboard_trace_handler(folder))

    def cache_budget(self, utilization: float, wanted: int, profile_run: Callable[[], Any]) -> int:
        """Bytes for the cache. `wanted` is what the options need; `profile_run` runs the largest step."""
        raise NotImplementedError

    def release_memory(self) -> None:
        """Hand the memory of dead tensors back to the system."""

    def versions(self) -> dict[str, str]:
        """Of the software below torch, for a bug report."""
        return {}


class Npu(Device):
    backend = "cpu:gloo,npu:hccl"
    default_max_num_seqs = 256
    default_max_num_tokens = 8192
    _NZ = 29

    def __init__(self, torch_npu: Any, index: int, dtype: torch.dtype, seed: int) -> None:
        npu = torch_npu.npu
        if index >= npu.device_count():
            raise ValueError(
                f"device {index} is needed but only {npu.device_count()} are visible; "
                "lower tp_size or check ASCEND_RT_VISIBLE_DEVICES"
            )
        npu.set_device(index)  # before any graph: the first one puts the update stream on this device
        self.name = npu.get_device_name(index)
        if npu.get_soc_version() not in (*range(220, 226), *range(250, 257)):
            raise EngineError(f"{self.name} is not an Atlas A2 (910B) or A3 chip, which the operators need")
        npu.config.allow_internal_format = True  # without it, a cast to NZ only warns
        super().__init__(torch.device("npu", index), torch_npu, npu, dtype)
        self.format_cast = torch_npu.npu_format_cast
        self.profiler = torch_npu.profiler
        self.generator = self.seeded(seed)
        self.row_generator = torch.Generator(self.where)
        settings = " ".join(f"{name}={os.environ[name]}" for name in ASCEND_DEFAULTS)
        logger.info("%s, torch_npu %s, %s", self.name, torch_npu.__version__, settings)

    def pack(self, weight: Tensor, operator: str, int8_inputs: bool = False) -> Any:
        weight = weight.contiguous()
        # NZ pays for int8 inputs. 16-bit weights gain nothing, and the weight-only matmuls take ND.
        if int8_inputs and limits.fits_nz(weight.shape, weight.dtype):
            # Tiles are 32 bytes wide, so packed int4 is cast as the bytes that it is.
            return self.format_cast(weight.view(torch.int8), self._NZ).view(weight.dtype)
        return weight

    def staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # The allocator reuses a pinned buffer only once the copies queued on it are done.
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def gumbel(self, shape: Sequence[int], seeds: dict[int, int]) -> Tensor:
        low, high = 2.0**-30, 1 - 2.0**-24  # 0 and 1 would give infinite noise
        uniform = torch.empty(shape, device=self.where).uniform_(low, high, generator=self.generator)
        for row, seed in seeds.items():
            uniform[row].uniform_(low, high, generator=self.row_generator.manual_seed(seed))
        return uniform.log_().neg_().log_().neg_()

    def cache_budget(self, utilization: float, wanted: int, profile_run: Callable[[], Any]) -> int:
        # The allocator keeps what the rehearsal used, so activations, graphs and communicators all count.
        self.release_memory()
        held = profile_run()
        self.runtime.synchronize()
        free, total = self.runtime.mem_get_info()
        del held
        return int(free - (1 - utilization) * total)

    def release_memory(self) -> None:
        gc.collect()
        self.runtime.synchronize()
        self.runtime.empty_cache()

    def versions(self) -> dict[str, str]:
        return {part: self.runtime.utils.get_cann_version(part) or "unknown" for part in ("CANN", "DRIVER")}


class Cpu(Device):
    name = "CPU"
    backend = "gloo"
    default_max_num_seqs = 64
    default_max_num_tokens = 1024

    def __init__(self, dtype: str, seed: int) -> None:
        from nano_npu import cpu

        exact = dtype in ("auto", "float32")
        super().__init__(torch.device("cpu"), cpu, cpu, torch.float32 if exact else getattr(torch, dtype))
        self.limited = self.checked
        self.random = random.Random(seed)
        if exact:
            self.weight_dtype = None
        if dtype == "auto":
            self.cache_dtype = torch.float16

    def pack(self, weight: Tensor, operator: str, int8_inputs: bool = False) -> Any:
        return self.runtime.pack(weight, operator)

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        return self.runtime.linear(x, weight, bias)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # numpy's zeros take no memory until they are written.
        return torch.from_numpy(np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(dtype)

    def gumbel(self, shape: Sequence[int], seeds: dict[int, int]) -> Tensor:
        rows = [seeds[row] if row in seeds else self.random.getrandbits(63) for row in range(shape[0])]
        return self.runtime.gumbel(rows, shape[1])

    def argmax(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.runtime.argmax(x)

    def warm_up(self) -> AbstractContextManager[Any]:
        return self.runtime.warm_up()

    def cache_budget(self, utilization: float, wanted: int, profile_run: Callable[[], Any]) -> int:
        return _modest_cache(wanted, int(_free_host_memory() * utilization))

    def release_memory(self) -> None:
        self.runtime.empty_cache()


class Meta(Device):
    """Shapes without values, as a card would have them, or as the CPU would if `name` asks for that."""

    name = "meta"
    holds_values = False

    def __init__(self, name: str, dtype: str, model_dtype: str, memory: int) -> None:
        from nano_npu import cpu
        from nano_npu.dry_run.footprint import Footprint

        self.footprint, self.memory = Footprint(), memory
        self.activations = self.graph_pool = self.room = 0  # bytes
        operators = self.footprint.operators()
        super().__init__(torch.device("meta"), operators, cpu, card_dtype(dtype, model_dtype))
        like: Any = Cpu(dtype, 0) if name == "cpu" else Npu
        self.default_max_num_seqs = like.default_max_num_seqs
        self.default_max_num_tokens = like.default_max_num_tokens
        if name == "cpu":
            self.dtype, self.cache_dtype, self.weight_dtype = like.dtype, like.cache_dtype, like.weight_dtype
            self.ops, self.limited = operators, False
        else:
            self.ops = limits.checked(operators, lambda: False)
            _set_ascend_defaults()  # they decide how many graphs a card has streams for

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        return x.new_empty(*x.shape[:-1], len(weight))

    def seeded(self, seed: int) -> None:
        return None

    def download(self, tensors: Sequence[Tensor]) -> Download:
        return Download([], self.runtime.Event())

    def gumbel(self, shape: Sequence[int], seeds: dict[int, int]) -> Tensor:
        return self.zeros(shape, torch.float32)

    @contextmanager
    def capture(self, graph: Any, pool: Any, updatable: bool) -> Iterator[None]:
        with self.footprint.rise() as rise:
            yield
        self.graph_pool = max(self.graph_pool, rise.size)

    def cache_budget(self, utilization: float, wanted: int, profile_run: Callable[[], Any]) -> int:
        weights = self.footprint.live
        with self.footprint.rise() as rise:
            profile_run()
        self.activations = rise.size + self.graph_pool  # graphs keep their memory to themselves
        self.room = int(utilization * self.memory) - weights - self.activations
        return self.room if self.limited else _modest_cache(wanted, self.room)


def _modest_cache(wanted: int, available: int) -> int:
    """A CPU shares its memory, so the cache takes 2 GiB unless the options need more."""
    return min(max(wanted, 2 * GIB), available)


def _free_host_memory() -> int:
    if os.path.exists("/proc/meminfo"):
        with open("/proc/meminfo") as lines:
            return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable"))
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def _version(text: str) -> tuple[int, ...]:
    """2.8.0.post1+git is (2, 8, 0, 1)."""
    match = re.match(r"(\d+)\.(\d+)\.(\d+)(?:\.post(\d+))?", text)
    return tuple(int(part or 0) for part in match.groups()) if match else ()


def check_versions(torch_version: str, torch_npu_version: str) -> None:
    ours, theirs = _version(torch_version), _version(torch_npu_version)
    if ours < (2, 8) or theirs < (2, 8, 0, 1) or ours[:2] != theirs[:2]:
        raise EngineError(
            f"found torch {torch_version} and torch_npu {torch_npu_version}; install torch >= 2.8.0 "
            "and torch_npu >= 2.8.0.post1 of the same minor version"
        )


def _set_ascend_defaults() -> None:
    for name, value in ASCEND_DEFAULTS.items():
        os.environ.setdefault(name, value)


def _import_torch_npu() -> Any:
    _set_ascend_defaults()
    try:
        import torch_npu
    except (ImportError, OSError, RuntimeError) as error:
        raise EngineError(
            f"torch_npu is installed but does not load ({str(error).splitlines()[0]}). Most likely CANN is "
            "not sourced: run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`, or ask for device 'cpu'"
        ) from error
    check_versions(torch.__version__, torch_npu.__version__)
    return torch_npu


def open_device(name: str, dtype: str, model_dtype: str, index: int, seed: int) -> Device:
    """The device that the options ask for. `auto` is the CPU only when there is no sign of a card."""
    card_expected = name == "npu" or bool(glob.glob("/dev/davinci[0-9]*"))
    if name == "cpu":
        return Cpu(dtype, seed)
    if importlib.util.find_spec("torch_npu") is None:
        if card_expected:
            raise EngineError(
                "an Ascend card needs torch_npu, which is not installed; install the release that matches "
                f"torch {torch.__version__}, or ask for device 'cpu'"
            )
        return Cpu(dtype, seed)
    torch_npu = _import_torch_npu()
    if not torch_npu.npu.is_available():
        if card_expected:
            raise EngineError("torch_npu sees no card; check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES")
        logger.warning("torch_npu is installed but sees no card: running on the CPU")
        return Cpu(dtype, seed)
    return Npu(torch_npu, index, card_dtype(dtype, model_dtype), seed)


def card_dtype(dtype: str, model_dtype: str) -> torch.dtype:
    if dtype == "auto":
        return torch.float16 if model_dtype == "float16" else torch.bfloat16
    return getattr(torch, dtype)
