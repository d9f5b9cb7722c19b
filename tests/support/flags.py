"""From a launch line to the engine's options."""

import shlex

from nano_npu.cli import flags
from nano_npu.cli.flags import Parser
from nano_npu.config import EngineConfig


def engine_config(line):
    parser = Parser()
    flags.add_engine_flags(parser)
    return EngineConfig.from_options(**flags.engine_options(parser.parse(shlex.split(line))))
