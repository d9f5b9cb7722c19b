"""An Atlas A2 or A3 card, through torch_npu: the device, its version checks, and workarounds for bugs."""

import gc
import glob
import importlib.util
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from packaging.version import InvalidVersion, Version
from torch import Tensor

from nano_npu.config import EngineError
from nano_npu.device.base import Device, DeviceOptions, Graph
from nano_npu.device.fallbacks import CannotCapture, Operator
from nano_npu.operators import limits
from nano_npu.operators.common import OPERATORS

logger = logging.getLogger(__name__)

ASCEND_DEFAULTS = {
    "HCCL_HOST_SOCKET_PORT_RANGE": "auto",  # another connection may be using HCCL's fixed ports
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",  # less fragmentation
    "TASK_QUEUE_ENABLE": "1",  # launch from a second thread; 2 cannot capture graphs
}
_OLDEST_TORCH_NPU = Version("2.8.0.post1")
_FIRST_TO_UPDATE_MLA = Version("2.8.0.post2")  # the first torch_npu whose graphs can update MLA's call
_OLDEST_CANN = "8.5"
_A2_SOCS = range(220, 226)
_A3_SOCS = range(250, 257)
_AIV = 3  # HCCL's code for collectives on the vector cores
_ND = 2  # the plain layout
_NZ = 29  # tiles of 16 rows by 32 bytes
_SPLIT_MAX_QUERIES = 16  # attention may split a request's keys over the cores up to this many queries
_MIN_CONVERTED = 32  # requests; torch reads a shorter Python list faster than a converted one
_EQUAL_HEADS_SIZES = (64, 128)  # the head sizes that CANN 8.5 takes with as many KV heads as query heads


class NpuEvent:
    """An event that reuses its `Stream` object while that stream is current.

    torch_npu's event makes a new `Stream` for each `record`, which costs as much host time as ten launches.
    """

    def __init__(self, npu: Any, index: int) -> None:
        self.npu = npu
        self.index = index
        self.event = npu.Event()
        self.stream = npu.current_stream(index)

    def record(self) -> None:
        if torch.accelerator.current_stream(self.index).stream_id != self.stream.stream_id:
            self.stream = self.npu.current_stream(self.index)
        self.event.record(self.stream)

    def synchronize(self) -> None:
        self.event.synchronize()

    def query(self) -> bool:
        """Whether `synchronize` would return at once."""
        return self.event.query()


class Npu(Device):
    """The device that the engine is written for: its operators, runtime and graphs are torch_npu's own."""

    backend = "cpu:gloo,npu:hccl"
    limited = True
    has_mc2 = True
    profile_file = "*/*/op_statistic.csv"

    def __init__(self, options: DeviceOptions) -> None:
        self.torch_npu = torch_npu = import_torch_npu()
        npu = torch_npu.npu
        if not npu.is_available():
            raise EngineError("torch_npu sees no card; check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES")
        if options.index >= npu.device_count():
            raise ValueError(
                f"device {options.index} is needed but only {npu.device_count()} are visible; "
                "lower tp_size or check ASCEND_RT_VISIBLE_DEVICES"
            )
        npu.set_device(options.index)  # before any graph: the first one puts the update stream on this device
        self.name = npu.get_device_name(options.index)
        if npu.get_soc_version() not in (*_A2_SOCS, *_A3_SOCS):
            raise EngineError(f"{self.name} is not an Atlas A2 (910B) or A3 chip, which the operators need")
        self.chip = limits.A3 if npu.get_soc_version() in _A3_SOCS else limits.A2
        npu.config.allow_internal_format = True  # without it, a cast to NZ only warns

        self.cann = Cann(self.versions()["CANN"])
        self.is_before_cann_9 = self.cann.may_be_before("9.0")
        kernels = patched_kernels(torch_npu, self.cann, lambda: self.table.warming_up)
        where = torch.device("npu", options.index)
        super().__init__(options, where, kernels=kernels, runtime=npu, graphs=npu)
        self.profiler = profiler = torch_npu.profiler
        with_statistics = profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1)
        self.profile_options = {"experimental_config": with_statistics}
        self.weight_stream = npu.Stream()
        self.upload_buffers = lru_cache(4)(self._upload_buffer)  # most steps repeat an earlier size

        settings = " ".join(f"{name}={os.environ[name]}" for name in ASCEND_DEFAULTS)
        logger.info(
            "%s, CANN %s, torch_npu %s, %s", self.name, self.cann.name, torch_npu.__version__, settings
        )
        if self.cann.is_before(_OLDEST_CANN):
            logger.warning(
                "CANN %s is older than %s, the first release that the engine is written for, and rejects "
                "some models; upgrade it, or see what works with `nano-npu bench check`",
                self.cann.name,
                _OLDEST_CANN,
            )

    def known_missing(self) -> dict[str, str]:
        """If CANN's release is unknown, each operator's first call shows whether its kernel is missing."""
        missing = {
            name: f"it needs CANN {declared.since_cann}, and this is {self.cann.name}"
            for name, declared in OPERATORS.items()
            if declared.since_cann and self.cann.is_before(declared.since_cann)
        }
        scatter = getattr(torch.ops.npu, "npu_scatter_pa_kv_cache", None)
        if scatter is None or "cache_mode" not in str(scatter.default._schema):
            missing["npu_scatter_pa_kv_cache"] = "in this torch_npu it writes only a tiled cache"
        return missing

    def pack(self, weight: Tensor, operator: str, int8_inputs: bool = False) -> Any:
        if operator == "linear":  # already uploaded in its final form, and may also be the embedding table
            return weight.contiguous()
        # NZ is faster for int8 inputs. 16-bit weights gain nothing, and the weight-only matmuls take ND.
        if int8_inputs and operator not in self.table.defined and limits.fits_nz(weight.shape, weight.dtype):
            weight = weight.contiguous()
            with self._apart_from_temporaries():
                return self._cast(weight, _NZ)
        with self._apart_from_temporaries():
            return weight.clone(memory_format=torch.contiguous_format)

    @contextmanager
    def _apart_from_temporaries(self) -> Iterator[None]:
        """Allocate on the weights' own stream, because the allocator keeps each stream's memory separate.

        The weights are then adjacent in memory, and all the pages of loading's temporaries can be freed.
        """
        npu = self.torch_npu.npu
        self.weight_stream.wait_stream(npu.current_stream())
        with npu.stream(self.weight_stream):
            yield
        npu.current_stream().wait_stream(self.weight_stream)

    def unpack(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu and int(self.torch_npu.get_npu_format(tensor)) == _NZ:
            return self._cast(tensor, _ND)
        return tensor

    def _cast(self, weight: Tensor, layout: int) -> Tensor:
        # Tiles are 32 bytes wide, so packed int4 is viewed as bytes for the cast.
        try:
            return self.torch_npu.npu_format_cast(weight.view(torch.int8), layout).view(weight.dtype)
        except RuntimeError as error:
            if "500001" not in str(error):  # before CANN 9.1, the first cast starts CANN's compiler
                raise
            raise EngineError(
                "int8 weights need CANN's compiler, which did not start (error 500001); source CANN's "
                "set_env.sh, keep its PYTHONPATH, and run `pip install attrs decorator scipy sympy cffi "
                "pyyaml psutil protobuf requests absl-py`"
            ) from error

    def new_event(self) -> NpuEvent:
        return NpuEvent(self.torch_npu.npu, self.where.index)

    def upload_into(self, target: Tensor, array: np.ndarray) -> None:
        """Reuse a pinned buffer, because a new one would cost as much host time as ten launches."""
        staged, values, done = self.upload_buffers(array.shape, target.dtype)
        if done.query():
            values[:] = array
            target.copy_(staged, non_blocking=True)
            done.record()
        else:  # the device has not read that buffer yet, which is rare, and the host should not wait
            super().upload_into(target, array)

    def _upload_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Any, NpuEvent]:
        """Make a pinned buffer to reuse: as a tensor and as an array, with the event of its last copy."""
        staged = self.staging(shape, dtype)
        return staged, staged.numpy(), self.new_event()

    def new_communicator(self, buffer_mib: int) -> tuple[str, Any]:
        options = graph_group_options(hccl_buffer_size=buffer_mib)  # HCCL_BUFFSIZE would affect all groups
        group = dist.new_group(pg_options=options)
        name = group._get_backend(self.where).get_hccl_comm_name(dist.get_rank())  # builds the communicator
        return name, group

    @contextmanager
    def capture(self, graph: Graph, pool: Any, updatable: bool) -> Iterator[None]:
        # If the garbage collector frees an old graph during a capture, that capture ends.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with super().capture(graph, pool, updatable):
                yield
        except RuntimeError as error:
            if not limits.is_out_of_streams(error):
                raise
            raise EngineError(
                "the card ran out of streams for graphs; list fewer sizes in graph_bs_decode and "
                "graph_bs_prefill, or use graph_mode='full_decode_only'"
            ) from error
        finally:
            if was_collecting:
                gc.enable()

    def prepare_update(self, lengths: list[dict[str, list[int]]]) -> list[Any]:
        """Convert the lists to C++ once for all the layers that share them.

        torch would convert a Python list again in every call. With 256 requests, that doubles an update's
        time.
        """
        if len(next(iter(lengths[0].values()))) < _MIN_CONVERTED:
            return lengths
        prepared = []
        for call, equal_calls in groupby(lengths):
            converted = {name: _script_list(*values) for name, values in call.items()}
            prepared += [converted for _ in equal_calls]
        return prepared

    def versions(self) -> dict[str, str]:
        version_of = self.torch_npu.npu.utils.get_cann_version
        return {part: version_of(part) or "unknown" for part in ("CANN", "DRIVER")}


@lru_cache(32)  # the query lengths seldom change, and a draft head's first pass repeats the model's lengths
def _script_list(first: int, *others: int) -> Any:
    """Return a list that lives in C++. Do not slice it: a slice loses its type, and operators reject it."""
    values = torch._C.ScriptList([first])
    values.extend(others)  # four times faster than the constructor, which infers each element's type
    return values


def graph_group_options(**config: int) -> Any:
    """Return the options of a process group that graphs use, or None if the backend is not HCCL.

    Its collectives run on the vector cores, which is faster and needs fewer streams. That mode is only for
    small all-to-alls, so the world group stays in HCCL's default mode.
    """
    if "hccl" not in dist.get_backend_config():
        return None
    if limits.EXPANSION_MODE not in os.environ:
        config["hccl_op_expansion_mode"] = _AIV
    options = import_torch_npu()._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = config
    return options


def has_card() -> bool:
    """Whether there is any sign of a card. An unusable card is an error, never a reason to use the CPU."""
    if glob.glob("/dev/davinci[0-9]*"):
        return True
    if importlib.util.find_spec("torch_npu") is None:
        return False
    if import_torch_npu().npu.is_available():
        return True
    logger.warning("torch_npu is installed but sees no card: running on the CPU")
    return False


def set_ascend_defaults() -> None:
    if os.environ.get("TASK_QUEUE_ENABLE") == "2":
        logger.warning("TASK_QUEUE_ENABLE=2 cannot capture graphs and reports errors late, so it is set to 1")
        del os.environ["TASK_QUEUE_ENABLE"]
    for name, value in ASCEND_DEFAULTS.items():
        os.environ.setdefault(name, value)


def import_torch_npu() -> Any:
    if importlib.util.find_spec("torch_npu") is None:
        raise EngineError(
            "an Ascend card needs torch_npu, which is not installed; install the release that matches "
            f"torch {torch.__version__}, or ask for device 'cpu'"
        )
    set_ascend_defaults()
    try:
        import torch_npu
    except (ImportError, OSError, RuntimeError) as error:
        raise EngineError(
            f"torch_npu is installed but does not load ({str(error).splitlines()[0]}). Most likely CANN is "
            "not sourced: run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`, or ask for device 'cpu'"
        ) from error
    check_versions(torch.__version__, torch_npu.__version__)
    return torch_npu


def check_versions(torch_version: str, torch_npu_version: str) -> None:
    ours = Version(torch_version)
    theirs = Version(torch_npu_version)
    if theirs < _OLDEST_TORCH_NPU or (ours.major, ours.minor) != (theirs.major, theirs.minor):
        raise EngineError(
            f"found torch {torch_version} and torch_npu {torch_npu_version}; install torch >= 2.8.0 "
            f"and torch_npu >= {_OLDEST_TORCH_NPU} of the same minor version"
        )


# Workarounds for bugs in some releases of CANN and torch_npu. No layer has to check a version.


class Cann:
    """The installed CANN. If its version cannot be parsed, `release` is None and its age is unknown."""

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            self.release: tuple[int, ...] | None = Version(name).release
        except InvalidVersion:
            self.release = None

    def is_before(self, version: str) -> bool:
        return self.release is not None and self.release < Version(version).release

    def may_be_before(self, version: str) -> bool:
        return self.release is None or self.is_before(version)


def patched_kernels(torch_npu: Any, cann: Cann, is_warming_up: Callable[[], bool]) -> SimpleNamespace:
    """Return torch_npu's operators as attributes, with wrappers around those that have a known bug."""
    kernels = {name: getattr(torch_npu, name) for name in OPERATORS if hasattr(torch_npu, name)}

    def patch(name: str, wrap: Callable[..., Operator], *details: Any) -> None:
        if name in kernels:
            kernels[name] = wrap(kernels[name], *details)

    if cann.may_be_before("9.1"):
        patch("npu_fused_infer_attention_score", _without_equal_heads, cann)
    if cann.may_be_before("9.0"):
        patch("npu_transpose_batchmatmul", _with_any_sides)
    if cann.is_before("9.0"):
        patch("npu_sparse_flash_attention", _advising_an_upgrade, cann)
    if Version(torch_npu.__version__) < _FIRST_TO_UPDATE_MLA:
        patch("npu_fused_infer_attention_score_v2", _outside_graphs, is_warming_up)
    return SimpleNamespace(**kernels)


def _without_equal_heads(attention: Operator, cann: Cann) -> Operator:
    """Wrap attention to pass each query head twice, where equal numbers of query and KV heads hit a bug."""
    refuses_sizes = cann.may_be_before("9.0")
    merges_wrongly = not cann.is_before("9.0")

    def goes_wrong(query: Tensor, options: dict[str, Any]) -> bool:
        if options["input_layout"] != "TND" or "query_rope" in options:  # other kernels, without the bug
            return False
        if options["num_heads"] != options["num_key_value_heads"]:
            return False
        if refuses_sizes and query.shape[-1] not in _EQUAL_HEADS_SIZES:
            return True
        # CANN 9.0 merges split keys wrongly for a request of one token. The test below uses only the numbers
        # of tokens and requests, because only those are fixed in a graph.
        may_split = len(query) <= _SPLIT_MAX_QUERIES * len(options["actual_seq_lengths"])
        return merges_wrongly and may_split

    def call(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        if not goes_wrong(query, options):
            return attention(query, key, value, **options)
        options["num_heads"] *= 2
        doubled = torch.stack([query, query], dim=2).flatten(1, 2)  # neighbours share a KV head
        out, log_sum = attention(doubled, key, value, **options)
        if options.get("softmax_lse_flag"):
            log_sum = log_sum[:, ::2].contiguous()
        return out[:, ::2].contiguous(), log_sum

    return call


def _with_any_sides(matmul: Operator) -> Operator:
    """Wrap the transposing matmul to use a plain one for the sizes that CANN 8.5 rejects, such as GLM-5's."""

    def call(x: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if all(side in limits.OLD_MATMUL_SIDES for side in weight.shape[1:]):
            return matmul(x, weight, **options)
        return x.permute(options["perm_x1"]).bmm(weight).transpose(0, 1).contiguous()

    return call


def _advising_an_upgrade(attention: Operator, cann: Cann) -> Operator:
    warn_once = cache(logger.warning)

    def call(*args: Any, **kwargs: Any) -> Any:
        warn_once("CANN %s has races in its sparse attention kernels; use 9.0 or later", cann.name)
        return attention(*args, **kwargs)

    return call


def _outside_graphs(attention: Operator, is_warming_up: Callable[[], bool]) -> Operator:
    """Keep MLA's call out of graphs. A replay would silently use the lengths from the capture."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_warming_up():
            raise CannotCapture(
                f"torch_npu before {_FIRST_TO_UPDATE_MLA} cannot update MLA's call in a graph"
            )
        return attention(*args, **kwargs)

    return call
