"""`--dry-run`: start one rank of the real engine on the `meta` device, and print its memory plan.

For a card it also prints a floor: a time below which no decode step can run.
"""

import io
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from math import ceil, prod

import torch

from nano_npu.checkpoint.matrices import find_format
from nano_npu.cli.meta_device import Footprint, Meta, MetaCheckpoint
from nano_npu.config import EngineConfig, check_number
from nano_npu.device import GIB, DeviceOptions
from nano_npu.device.parallel import Parallel, open_exchange
from nano_npu.hub import with_folders
from nano_npu.kv_cache import Capacity
from nano_npu.memory import CacheMemory, DoesNotFit, wanted_capacity
from nano_npu.model_config import ModelConfig
from nano_npu.models import check_layout
from nano_npu.models.loader import load
from nano_npu.operators.limits import MIB
from nano_npu.plan import FULL, BatchShape, GraphKey, Plan
from nano_npu.runner import Runner

# The floor's constants, for both chips. docs/benchmarks.md compares the floor with published steps.
_BYTES_PER_MS = 1.38e9  # the bandwidth that a card reaches; its nominal one is higher
_KERNEL_MS = 0.005
_ALL_REDUCE_MS = 0.015


@torch.inference_mode()
def dry_run(config: EngineConfig, device_memory_gib: float, chip: str = "a3") -> int:
    """Print the plan for a chip, "a2" or "a3". Return the exit status: 1 if the server would not start."""
    check_number("--device-memory", device_memory_gib, 0.001)
    config = with_folders(config, weights=False)
    model_config = ModelConfig.of(config)
    check_layout(model_config, config)
    if _print_plan(config, model_config, device_memory_gib, chip):
        return 0
    if not config.quantization and find_format(model_config).gives_floats:
        with redirect_stdout(io.StringIO()):
            fits = _print_plan(replace(config, quantization="w8a8"), model_config, device_memory_gib, chip)
        if fits:
            print("It would fit with --quantization w8a8, which turns the weights into int8 as they load.")
    return 1


def _print_plan(config: EngineConfig, model_config: ModelConfig, device_memory_gib: float, chip: str) -> bool:
    """Print the plan, and return whether the model fits."""
    options = DeviceOptions(config.dtype, model_config.dtype, fallback_ops=config.fallback_ops)
    device = Meta(config.device, options, int(device_memory_gib * GIB), chip.upper())
    _print_layout(config, model_config)
    with device.footprint, device.torch_limits:
        wanted = wanted_capacity(config, model_config, device)
        exchange = open_exchange(config, model_config, device, wanted, connected=False)
        if exchange.mc2 and device.limited:
            device.buffers = exchange.mc2.device_mib * MIB
        parallel = Parallel.of(config, 0, connected=False, exchange=exchange)
        loaded = load(config, model_config, device, parallel, MetaCheckpoint)
        print(f"weights: {device.footprint.live / GIB:.2f} GiB per device")
        memory = CacheMemory(config, loaded)
        try:
            capacity = _size_cache(memory, wanted, device)
        except DoesNotFit as error:
            print(f"KV cache: {max(device.room, 0) / GIB:.2f} GiB per device at most")
            share = min(config.gpu_memory_utilization, config.weights_and_cache_share or 1)
            print(f"The model does not fit in {share:.0%} of {device_memory_gib:g} GiB: {error.reason}")
            return False
        runner = Runner(memory.config, loaded, (), capacity)
        _print_cache(memory, capacity)
        if capacity.max_model_len < wanted.max_model_len:
            print(f"The server would cut max_model_len from {wanted.max_model_len} to what the cache holds.")
        _print_graphs(runner.graphs.wanted_keys())
        if device.limited:
            _print_floor(runner, memory, device.footprint)
    return True


def _size_cache(memory: CacheMemory, wanted: Capacity, device: Meta) -> Capacity:
    try:
        return memory.size(wanted, profile=True)
    except DoesNotFit:
        if not memory.config.num_blocks:
            raise
        print("The server would start, as num_blocks skips its profile run, but a large step may not fit.")
        return memory.size(wanted, profile=False)
    finally:
        buffers = f", with {device.buffers // MIB} MiB of buffers for MC2" if device.buffers else ""
        print(f"peak activations: {device.activations / GIB:.2f} GiB per device{buffers}")


def _print_floor(runner: Runner, memory: CacheMemory, footprint: Footprint) -> None:
    """Print the least time of the largest decode step: its bytes over the bandwidth, plus its kernels."""
    config = runner.config
    capacity = runner.capacity
    model = runner.model.config
    layers = memory.loaded.layers
    num_requests = min(capacity.max_num_seqs, capacity.max_num_tokens, capacity.num_blocks)
    length = min(capacity.max_model_len, capacity.num_blocks // num_requests * config.block_size)

    batch = runner.inputs.upload(Plan.empty(), GraphKey(FULL, BatchShape.uniform(num_requests, 1)))
    footprint.num_kernels = 0
    footprint.weight_bytes.clear()
    runner.graphs.forward(batch)
    num_bytes: float = footprint.weight_bytes.total() + num_requests * memory.slot_bytes
    if model.num_experts:  # with even routing, this share of the experts gets no token and is not read
        idle_share = (1 - model.num_experts_per_tok / model.num_experts) ** (num_requests * config.dp_size)
        num_bytes -= idle_share * footprint.weight_bytes["npu_grouped_matmul"]
    for layer in layers:
        num_keys = min(length, getattr(layer, "top_k", length))  # sparse attention reads only some
        token_bytes = sum(map(prod, layer.token_shapes)) * runner.device.cache_dtype.itemsize
        num_bytes += num_requests * num_keys * token_bytes

    floor = num_bytes / _BYTES_PER_MS + footprint.num_kernels * _KERNEL_MS
    if config.attn_tp_size > 1:
        floor += 2 * len(layers) * _ALL_REDUCE_MS
    print(
        f"decode floor: {floor:.2f} ms a step, for {num_requests * config.dp_size} requests "
        f"of {length} tokens ({num_bytes / GIB:.2f} GiB read and {footprint.num_kernels} kernels "
        "per device, without drafts)"
    )


def _print_layout(config: EngineConfig, model_config: ModelConfig) -> None:
    print(f"devices: {config.tp_size}")
    groups = "1 attention group" if config.dp_size == 1 else f"{config.dp_size} attention groups"
    parts = [f"{groups} of {config.attn_tp_size}"]
    if model_config.num_experts and config.expert_parallel:
        parts.append(f"{model_config.num_experts // config.tp_size} experts on each device (EP)")
    elif model_config.num_experts and config.tp_size > 1:
        parts.append("each expert split over all the devices")
    print(f"layout: {'; '.join(parts)}")


def _print_cache(memory: CacheMemory, capacity: Capacity) -> None:
    config = memory.config
    paged = memory.num_bytes(capacity._replace(num_state_slots=0))
    recurrent = memory.num_bytes(capacity) - paged
    states = f", and {recurrent / GIB:.2f} GiB of recurrent state" if recurrent else ""
    print(f"KV cache: {paged / GIB:.2f} GiB per device{states}")

    def each_and_all(count: int) -> str:
        groups = config.dp_size
        return f"{count} per attention group, {count * groups} in all" if groups > 1 else str(count)

    blocks_per_request = ceil(capacity.max_model_len / config.block_size)
    print(f"tokens that fit: {each_and_all(capacity.num_blocks * config.block_size)}")
    print(
        f"full-length requests that fit: {each_and_all(capacity.num_blocks // blocks_per_request)} "
        f"(max_model_len is {capacity.max_model_len}, "
        f"and {capacity.max_num_seqs * config.dp_size} may run at once)"
    )
    if recurrent and capacity.max_num_seqs > capacity.num_blocks // blocks_per_request:
        print("Recurrent state is reserved per request. A lower --max-num-seqs gives it back to the cache.")


def _print_graphs(keys: list[GraphKey]) -> None:
    sizes = defaultdict(list)
    for mode, shape in keys:
        if shape.is_uniform:
            sizes["decode" if shape.query_len == 1 else "decode with drafts"].append(shape.num_requests)
        else:
            sizes["mixed" if mode == FULL else mode].append(shape.num_tokens)
    kinds = [" ".join([kind, *map(str, sizes[kind])]) for kind in sorted(sizes)]
    print(f"graph sizes: {'; '.join(kinds) or 'none'}")
