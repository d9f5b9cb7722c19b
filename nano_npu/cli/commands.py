"""The `nano-npu` command, and the engine's options as flags."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, fields
from typing import Any, get_args

from nano_npu.config import EngineConfig, EngineError
from nano_npu.server.config import ServerConfig

# The spellings in SGLang's and vLLM's launch scripts.
_ALIASES = {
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
_OFF_SWITCHES = {"--disable-radix-cache": "enable_prefix_caching", "--disable-overlap-schedule": "overlap"}


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text} is not a JSON object; put one in single quotes")
    return value


def _nnodes(text: str) -> str:
    if text != os.environ.get("GROUP_WORLD_SIZE", "1"):  # torchrun's count of nodes
        raise argparse.ArgumentTypeError(
            f"several nodes start with torchrun: on each, run torchrun --nnodes {text} --node-rank RANK "
            "--nproc-per-node DEVICES --master-addr HOST serve.py --tp-size ALL_DEVICES ..."
        )
    return text


def _parsing(option: Field[Any]) -> dict[str, Any]:
    """How argparse should read a field of this type."""
    if option.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if option.metadata["choices"]:
        return {"choices": [choice for choice in option.metadata["choices"] if choice is not None]}
    if option.name == "speculative_config":
        return {"type": json_object, "metavar": "JSON"}
    kind: Any = get_args(option.type)[0] if option.default is None else option.type
    if get_args(kind):  # a sequence
        return {"nargs": "+"} | (
            {"type": int, "metavar": "N"} if kind == Sequence[int] else {"metavar": "NAME"}
        )
    return {"type": kind, "metavar": {int: "N", float: "X"}.get(kind)}


def _add_flags(group: argparse._ArgumentGroup, config: type) -> None:
    for option in fields(config):
        has_default = option.default not in (MISSING, None, ())
        group.add_argument(
            "--" + option.name.replace("_", "-"),
            *_ALIASES.get(option.name, ()),
            help=option.metadata["help"] + (f" (default: {option.default})" if has_default else ""),
            **_parsing(option),
        )


def _given(args: argparse.Namespace, config: type) -> dict[str, Any]:
    values = {option.name: getattr(args, option.name) for option in fields(config)}
    return {name: value for name, value in values.items() if value is not None}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each of the engine's options. `parser.set_defaults(model=...)` can follow."""
    parser.allow_abbrev = False
    engine = parser.add_argument_group("engine")
    _add_flags(engine, EngineConfig)
    for flag, name in _OFF_SWITCHES.items():
        same = f"the same as --no-{name.replace('_', '-')}"
        engine.add_argument(flag, dest=name, action="store_false", default=None, help=same)
    engine.add_argument("--enforce-eager", action="store_true", help="the same as --graph-mode none")

    idle = parser.add_argument_group("accepted from other engines' launch scripts, with no effect")
    idle.add_argument("--attention-backend", choices=["ascend"])
    idle.add_argument("--mm-attention-backend", choices=["ascend_attn"])
    idle.add_argument("--enable-dp-attention", action="store_true")
    idle.add_argument("--nnodes", type=_nnodes, metavar="1")
    idle.add_argument("--trust-remote-code", action="store_true")


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, `model` among them, for `LLM(**options)`."""
    if args.model is None:
        raise ValueError("no model was given; add --model FOLDER_OR_HUB_NAME")
    return _given(args, EngineConfig) | ({"enforce_eager": True} if args.enforce_eager else {})


def _serve(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("nano-npu serve", description="Serve a model with OpenAI's API.")
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--dry-run", action="store_true", help="print the memory plan and exit")
    parser.add_argument(
        "--device-memory", type=float, default=61.0, metavar="GIB", help="for --dry-run (default: 61)"
    )
    _add_flags(parser.add_argument_group("server"), ServerConfig)
    add_engine_flags(parser)
    args = parser.parse_args(argv)
    if args.model and args.positional_model:
        parser.error(f"unrecognized arguments: {args.positional_model}")
    args.model = args.model or args.positional_model
    config = EngineConfig.from_options(**engine_options(args))

    if args.dry_run:
        from nano_npu.dry_run.report import dry_run

        return dry_run(config, args.device_memory)

    from nano_npu.server.engine_loop import run_server

    options: dict[str, Any] = {"served_model_name": [config.model], "api_key": os.getenv("NANO_NPU_API_KEY")}
    return run_server(config, ServerConfig(**options | _given(args, ServerConfig)))


def _bench(argv: Sequence[str]) -> int:
    from nano_npu.bench import main

    return main(list(argv)) or 0


def _run(command: Callable[[Sequence[str]], int], argv: Sequence[str]) -> int:
    try:
        return command(argv)
    except (ValueError, EngineError) as error:
        print(f"nano-npu: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def serve(argv: Sequence[str]) -> int:
    return _run(_serve, argv)


def bench(argv: Sequence[str]) -> int:
    return _run(_bench, argv)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    commands = {"serve": serve, "bench": bench}
    parser = argparse.ArgumentParser("nano-npu", description="An LLM inference engine for Ascend NPUs.")
    parser.add_argument("command", choices=commands, help="each has its own --help")
    return commands[parser.parse_args(argv[:1]).command](argv[1:])
