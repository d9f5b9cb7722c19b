"""The commands, `serve` and `bench`. Each takes its arguments and returns the exit status."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import nano_npu
from nano_npu.cli import flags
from nano_npu.cli.flags import STRAY_VALUE, Parser
from nano_npu.cli.nodes import exit_with_torchrun, run_node
from nano_npu.config import EngineConfig, EngineError
from nano_npu.server.config import ServerConfig

_INTERRUPTED = 128 + signal.SIGINT  # the status that a shell reports for Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        argv = sys.argv[1:]
    commands = {"serve": serve, "bench": bench}
    parser = _parser("nano-npu", "An LLM inference engine for Ascend NPUs.")
    parser.add_argument("command", choices=commands, help="each has its own --help")
    name = parser.parse(argv[:1]).command
    return commands[name](argv[1:])


def serve(argv: Sequence[str]) -> int:
    return _run(_serve, argv)


def bench(argv: Sequence[str]) -> int:
    from nano_npu.bench import main as run_benchmark  # late, to avoid a circular import

    return _run(run_benchmark, argv)


def _run(command: Callable[[Sequence[str]], int], argv: Sequence[str]) -> int:
    """Run a command. An expected error prints one line. Any other error is a bug, and keeps its traceback."""
    try:
        return command(argv)
    except (ValueError, EngineError) as error:
        print(f"nano-npu: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _serve(argv: Sequence[str]) -> int:
    args = _parse_serve_flags(argv)
    engine_options, server_options = flags.serve_options(args)
    nodes = engine_options.pop("nodes", None)
    config = EngineConfig.from_options(**engine_options)
    if nodes and config.tp_size % nodes.size:
        raise ValueError(
            f"{nodes.size} nodes must divide tp_size={config.tp_size}, which counts all the devices"
        )
    server_options.setdefault("served_model_name", [config.model])
    server_options.setdefault("api_key", os.getenv("NANO_NPU_API_KEY", os.getenv("VLLM_API_KEY")))
    server = ServerConfig(**server_options)

    # These imports come late, so that --help and a bad flag are answered at once.
    if args.dry_run:
        from nano_npu.cli.dry_run import dry_run

        return dry_run(config, args.device_memory, args.chip)

    if sys.stderr is sys.__stderr__:  # unless the caller has redirected it
        sys.stderr = io.TextIOWrapper(_Log(2, "w", closefd=False), errors="replace", write_through=True)
    if nodes:
        return run_node(nodes, config.tp_size, server.drain_timeout, argv)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_torchrun()

    from nano_npu.server.launch import run_server

    return run_server(config, server)


class _Log(io.FileIO):
    """A file that drops what it cannot write. A progress bar on a full disk must not stop the server."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _parser(command: str, description: str) -> Parser:
    parser = Parser(command, description=description)
    parser.add_argument("--version", action="version", version=f"nano-npu {nano_npu.__version__}")
    return parser


def _parse_serve_flags(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser("nano-npu serve", "Serve a model with OpenAI's API.")
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--dry-run", action="store_true", help="print the memory plan and exit")
    parser.add_argument(
        "--device-memory", type=float, default=61.0, metavar="GIB", help="for --dry-run (default: 61)"
    )
    parser.add_argument("--chip", choices=["a2", "a3"], default="a3", help="for --dry-run (default: a3)")
    flags.add_config_flags(parser.add_argument_group("server"), ServerConfig)
    flags.add_engine_flags(parser)

    args = parser.parse(argv)
    if args.model and args.positional_model:
        parser.error(STRAY_VALUE)
    args.model = args.model or args.positional_model
    return args
