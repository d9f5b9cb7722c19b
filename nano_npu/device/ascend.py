"""An Atlas A2 or A3 card, through torch_npu."""

import gc
import glob
import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from packaging.version import Version
from torch import Tensor

from nano_npu.config import EngineError
from nano_npu.device import limits
from nano_npu.device.ascend_stream import NpuEvent, Upload
from nano_npu.device.base import Device, DeviceOptions
from nano_npu.device.protocols import Graph
from nano_npu.device.workarounds import Cann, mended_kernels

logger = logging.getLogger(__name__)

ASCEND_DEFAULTS = {
    "HCCL_HOST_SOCKET_PORT_RANGE": "auto",  # its fixed ports are ones that any connection may have taken
    "HCCL_OP_EXPANSION_MODE": "AIV",  # collectives on the vector cores: faster, and fewer streams per graph
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",  # less fragmentation
    "TASK_QUEUE_ENABLE": "1",  # launch from a second thread; 2 cannot capture graphs
}
_OLDEST_TORCH_NPU = Version("2.8.0.post1")
_OLDEST_CANN = "8.5"
_A2_SOCS = range(220, 226)
_A3_SOCS = range(250, 257)
_ND = 2  # the plain layout
_NZ = 29  # tiles of 16 rows by 32 bytes


class Npu(Device):
    """The device that the engine is written for: its operators, runtime and graphs are torch_npu's own."""

    backend = "cpu:gloo,npu:hccl"
    limited = True
    has_mc2 = True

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
        kernels = mended_kernels(torch_npu, self.cann, lambda: self.table.warming_up)
        where = torch.device("npu", options.index)
        super().__init__(options, where, kernels=kernels, runtime=npu, graphs=npu)
        self.profiler = torch_npu.profiler
        self.weight_stream = npu.Stream()
        self.uploads = lru_cache(4)(self._new_upload)  # step after step, the sizes repeat

        settings = " ".join(f"{name}={os.environ[name]}" for name in ASCEND_DEFAULTS)
        logger.info(
            "%s, CANN %s, torch_npu %s, %s", self.name, self.cann.name, torch_npu.__version__, settings
        )
        if self.cann.is_before(_OLDEST_CANN):
            logger.warning(
                "CANN %s is older than %s, the first release that the engine is written for, and refuses "
                "some models; upgrade it, or see what works with `nano-npu bench check`",
                self.cann.name,
                _OLDEST_CANN,
            )

    def known_missing(self) -> dict[str, str]:
        """If CANN does not name its release, each operator's first call will tell."""
        missing = {
            name: f"it needs CANN {first}, and this is {self.cann.name}"
            for name, first in limits.FIRST_CANN.items()
            if self.cann.is_before(first)
        }
        if not _has_argument("npu_scatter_pa_kv_cache", "cache_mode"):
            missing["npu_scatter_pa_kv_cache"] = "this torch_npu's writes only a tiled cache"
        return missing

    def pack(self, weight: Tensor, operator: str, int8_inputs: bool = False) -> Any:
        if operator == "linear":  # it is uploaded as it will stay, and may be the embedding's table too
            return weight.contiguous()
        # NZ pays for int8 inputs. 16-bit weights gain nothing, and the weight-only matmuls take ND.
        if int8_inputs and operator not in self.table.defined and limits.fits_nz(weight.shape, weight.dtype):
            weight = weight.contiguous()
            with self._apart_from_temporaries():
                return self._cast(weight, _NZ)
        with self._apart_from_temporaries():
            return weight.clone(memory_format=torch.contiguous_format)

    @contextmanager
    def _apart_from_temporaries(self) -> Iterator[None]:
        """The allocator keeps each stream's memory apart. So weights that are made on a stream of their own
        lie end to end, and the pages that loading used for other things can all be given back.
        """
        npu = self.torch_npu.npu
        self.weight_stream.wait_stream(npu.current_stream())
        with npu.stream(self.weight_stream):
            yield
        npu.current_stream().wait_stream(self.weight_stream)

    def unpack(self, tensor: Tensor) -> Tensor:
        if int(self.torch_npu.get_npu_format(tensor)) == _NZ:
            return self._cast(tensor, _ND)
        return tensor

    def _cast(self, weight: Tensor, layout: int) -> Tensor:
        # Tiles are 32 bytes wide, so packed int4 is cast as the bytes that it is.
        return self.torch_npu.npu_format_cast(weight.view(torch.int8), layout).view(weight.dtype)

    def new_event(self) -> NpuEvent:
        return NpuEvent(self.torch_npu.npu, self.where.index)

    def upload_into(self, target: Tensor, array: np.ndarray) -> None:
        upload = self.uploads(array.shape, target.dtype)
        if upload.done.query():
            upload.start(target, array)
        else:  # the device has yet to read that buffer, which is rare, and the host should not wait
            super().upload_into(target, array)

    def _new_upload(self, shape: tuple[int, ...], dtype: torch.dtype) -> Upload:
        return Upload(self.staging(shape, dtype), self.new_event())

    def new_communicator(self, buffer_mib: int) -> tuple[str, Any]:
        options = self.torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
        options.hccl_config = {"hccl_buffer_size": buffer_mib}  # HCCL_BUFFSIZE would size all of them
        group = dist.new_group(pg_options=options)
        name = group._get_backend(self.where).get_hccl_comm_name(dist.get_rank())  # this builds it
        return name, group

    @contextmanager
    def capture(self, graph: Graph, pool: Any, updatable: bool) -> Iterator[None]:
        # A dead graph that is collected in the middle of a capture ends that capture.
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

    def versions(self) -> dict[str, str]:
        version_of = self.torch_npu.npu.utils.get_cann_version
        return {part: version_of(part) or "unknown" for part in ("CANN", "DRIVER")}


def _has_argument(operator: str, argument: str) -> bool:
    overloads = getattr(torch.ops.npu, operator, None)
    return overloads is not None and any(
        each.name == argument for each in overloads.default._schema.arguments
    )


def has_card() -> bool:
    """Whether there is any sign of a card. An unusable one is an error, never a reason for the CPU."""
    if glob.glob("/dev/davinci[0-9]*"):
        return True
    if importlib.util.find_spec("torch_npu") is None:
        return False
    if import_torch_npu().npu.is_available():
        return True
    logger.warning("torch_npu is installed but sees no card: running on the CPU")
    return False


def set_ascend_defaults() -> None:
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
