"""`--dry-run`: start one rank of the real engine on the `meta` device, and print its memory plan."""

import io
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from math import ceil

import torch

from nano_npu.checkpoint.matrices import find_format
from nano_npu.cli.meta_device import Meta, MetaCheckpoint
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
from nano_npu.plan import FULL, GraphKey
from nano_npu.runner import Runner


@torch.inference_mode()
def dry_run(config: EngineConfig, device_memory_gib: float) -> int:
    """Print the plan, and return the exit status: 1 if one request of full length does not fit."""
    check_number("--device-memory", device_memory_gib, 0.001)
    config = with_folders(config, weights=False)
    model_config = ModelConfig.of(config)
    check_layout(model_config, config)
    if _print_plan(config, model_config, device_memory_gib):
        return 0
    if _would_fit_in_int8(config, model_config, device_memory_gib):
        print("It would fit with --quantization w8a8, which turns the weights into int8 as they load.")
    return 1


def _would_fit_in_int8(config: EngineConfig, model_config: ModelConfig, device_memory_gib: float) -> bool:
    if config.quantization or not find_format(model_config).gives_floats:
        return False
    with redirect_stdout(io.StringIO()):
        return _print_plan(replace(config, quantization="w8a8"), model_config, device_memory_gib)


def _print_plan(config: EngineConfig, model_config: ModelConfig, device_memory_gib: float) -> bool:
    """Print the plan, and return whether the model fits."""
    options = DeviceOptions(config.dtype, model_config.dtype, fallback_ops=config.fallback_ops)
    device = Meta(config.device, options, int(device_memory_gib * GIB))
    _print_layout(config, model_config)
    with device.footprint:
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
        graph_keys = Runner(memory.config, loaded, (), capacity).graphs.wanted_keys()
    _print_cache(memory, capacity)
    _print_graphs(graph_keys)
    return True


def _size_cache(memory: CacheMemory, wanted: Capacity, device: Meta) -> Capacity:
    try:
        capacity = memory.size(wanted, profile=True)
    finally:
        buffers = f", with {device.buffers // MIB} MiB of buffers for MC2" if device.buffers else ""
        print(f"peak activations: {device.activations / GIB:.2f} GiB per device{buffers}")
    if capacity.max_model_len < wanted.max_model_len:
        raise DoesNotFit(
            f"a request of its full {wanted.max_model_len} tokens is too long for the cache; "
            f"lower max_model_len to {capacity.max_model_len}, as the server would by itself"
        )
    return capacity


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


def _print_graphs(keys: list[GraphKey]) -> None:
    sizes = defaultdict(list)
    for mode, shape in keys:
        if shape.is_uniform:
            sizes["decode" if shape.query_len == 1 else "decode with drafts"].append(shape.num_requests)
        else:
            sizes["mixed" if mode == FULL else mode].append(shape.num_tokens)
    kinds = [" ".join([kind, *map(str, sizes[kind])]) for kind in sorted(sizes)]
    print(f"graph sizes: {'; '.join(kinds) or 'none'}")
