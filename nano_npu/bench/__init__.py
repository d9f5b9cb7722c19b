"""The benchmarks.

Each command is a module with `add_flags(parser)` and `run(args)`, which returns the exit status.
"""

import importlib
from collections.abc import Sequence

from nano_npu.cli.flags import Parser

_COMMANDS = {
    "offline": "throughput of an engine in this process (the default)",
    "serve": "throughput and latency of any OpenAI-compatible server",
    "gsm8k": "few-shot accuracy on GSM8K",
    "check": "compare the device's operators and graphs with their definitions",
}


def main(argv: Sequence[str]) -> int:
    if not argv or argv[0].startswith("-"):
        argv = ["offline", *argv]
    name, *flags = argv
    if name not in _COMMANDS:
        raise ValueError(f"unknown benchmark {name!r}; choose from {', '.join(_COMMANDS)}")
    command = importlib.import_module(f"{__name__}.{name}")  # only this one: `serve` needs no torch
    parser = Parser(
        f"nano-npu bench {name}",
        description=_COMMANDS[name],
        epilog=f"The benchmarks are {', '.join(_COMMANDS)}; each has its own --help.",
        allow_abbrev=False,
    )
    command.add_flags(parser)
    return command.run(parser.parse(flags))
