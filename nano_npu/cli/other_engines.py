"""The spellings in SGLang's and vLLM's launch scripts."""

import argparse
import os

ALIASES = {  # our option: their flags of the same meaning
    "model": ["--model-path"],
    "max_model_len": ["--context-length"],
    "max_num_seqs": ["--max-running-requests"],
    "max_num_batched_tokens": ["--chunked-prefill-size"],
    "block_size": ["--page-size"],
    "gpu_memory_utilization": ["--mem-fraction-static"],
    "graph_bs_decode": ["--cuda-graph-bs-decode"],
    "graph_bs_prefill": ["--cuda-graph-bs-prefill"],
    "tp_size": ["--tp", "--tensor-parallel-size"],
    "dp_size": ["--dp"],
}
_OFF_SWITCHES = {  # their flag: the option of ours that it turns off
    "--disable-radix-cache": "enable_prefix_caching",
    "--disable-overlap-schedule": "overlap",
}


def add_switches(group: argparse._ArgumentGroup) -> None:
    """Their flags that stand for one value of one of ours."""
    for flag, name in _OFF_SWITCHES.items():
        meaning = f"the same as --no-{name.replace('_', '-')}"
        group.add_argument(flag, dest=name, action="store_false", default=None, help=meaning)
    group.add_argument("--enforce-eager", action="store_true", help="the same as --graph-mode none")


def add_ignored_flags(parser: argparse.ArgumentParser) -> None:
    """Their flags that ask for what this engine does anyway."""
    group = parser.add_argument_group("accepted from other engines' launch scripts, with no effect")
    group.add_argument("--attention-backend", choices=["ascend"])
    group.add_argument("--mm-attention-backend", choices=["ascend_attn"])
    group.add_argument("--enable-dp-attention", action="store_true")
    group.add_argument("--nnodes", type=_nnodes, metavar="1")
    group.add_argument("--trust-remote-code", action="store_true")


def _nnodes(text: str) -> str:
    if text != os.environ.get("GROUP_WORLD_SIZE", "1"):  # torchrun's count of nodes
        raise argparse.ArgumentTypeError(
            f"several nodes start with torchrun: on each, run torchrun --nnodes {text} --node-rank RANK "
            "--nproc-per-node DEVICES --master-addr HOST serve.py --tp-size ALL_DEVICES ..."
        )
    return text
