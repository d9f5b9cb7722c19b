"""`--dry-run`: start one rank of the real engine on `meta`, and print what its memory would hold."""

from collections import defaultdict

import torch

from nano_npu.config import EngineConfig, check_number
from nano_npu.device.base import GIB, Meta
from nano_npu.device.parallel import Parallel, check_layout
from nano_npu.memory import DoesNotFit
from nano_npu.model_config import ModelConfig, find_folder
from nano_npu.models import find_family
from nano_npu.plan import Capacity
from nano_npu.runner import Runner
from nano_npu.startup import profile_run


@torch.inference_mode()
def dry_run(config: EngineConfig, device_memory_gib: float) -> int:
    """Returns the exit status: 1 if one request of full length does not fit."""
    check_number("--device-memory", device_memory_gib, 0.001)
    model_config = ModelConfig(find_folder(config.model, weights=False))
    find_family(model_config)
    check_layout(model_config, config)
    device = Meta(config.device, config.dtype, model_config.dtype, int(device_memory_gib * GIB))
    with device.footprint:
        runner = Runner(config, model_config, (), device, Parallel.of(config, 0, connected=False))
        wanted, weights = runner.capacity, device.footprint.live
        print(f"weights: {weights / GIB:.2f} GiB per device")
        room = device.cache_budget(config.gpu_memory_utilization, 0, lambda: profile_run(runner, wanted))
        print(f"peak activations: {device.activations / GIB:.2f} GiB per device")

        try:
            capacity = runner.memory.fit(wanted, lambda asked: device.grant(room, asked))
            if capacity.max_model_len < wanted.max_model_len:
                raise DoesNotFit(
                    f"a request of its full {wanted.max_model_len} tokens is too long for the cache; "
                    f"lower max_model_len to {capacity.max_model_len}, as the server would by itself"
                )
        except DoesNotFit as error:
            reason = str(error).removeprefix("the model does not fit: ")
            print(f"KV cache: {max(room, 0) / GIB:.2f} GiB per device at most")
            share = f"{config.gpu_memory_utilization:.0%} of {device_memory_gib:g} GiB"
            print(f"The model does not fit in {share}: {reason}")
            return 1
        runner.resize(capacity)
    _print_capacity(runner, capacity)
    return 0


def _print_capacity(runner: Runner, capacity: Capacity) -> None:
    config, size = runner.config, runner.memory.size_of(capacity)
    paged = runner.memory.size_of(capacity._replace(num_snapshots=None))
    states = f", and {(size - paged) / GIB:.2f} GiB of recurrent state" if size > paged else ""
    print(f"KV cache: {paged / GIB:.2f} GiB per device{states}")

    def each_and_all(count: int) -> str:
        groups = config.dp_size
        return f"{count} per attention group, {count * groups} in all" if groups > 1 else str(count)

    full_length = capacity.num_blocks // -(-capacity.max_model_len // config.block_size)
    print(f"tokens that fit: {each_and_all(capacity.num_blocks * config.block_size)}")
    print(
        f"full-length requests that fit: {each_and_all(full_length)} (max_model_len is "
        f"{capacity.max_model_len}, and {capacity.max_num_seqs * config.dp_size} may run at once)"
    )

    sizes = defaultdict(list)
    for mode, shape in runner.dispatcher.graphs:
        if shape.query_len:
            sizes["decode" if shape.query_len == 1 else "decode with drafts"].append(shape.num_requests)
        else:
            sizes["mixed" if mode == "full" else mode].append(shape.num_tokens)
    kinds = (" ".join([kind, *map(str, own)]) for kind, own in sorted(sizes.items()))
    print(f"graph sizes: {'; '.join(kinds) or 'none'}")
