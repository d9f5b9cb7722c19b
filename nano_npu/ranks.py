"""The engine's ranks. Rank 0 runs in the caller's process, and the others repeat its calls."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nano_npu.config import EngineConfig
from nano_npu.device import open_device
from nano_npu.model_config import ModelConfig
from nano_npu.models import find_family
from nano_npu.parallel import Parallel, check_layout
from nano_npu.processors import LogitsProcessor
from nano_npu.runner import Runner
from nano_npu.startup import prepare


class Ranks:
    def __init__(self, config: EngineConfig, processors: Sequence[type[LogitsProcessor]]) -> None:
        model_config = ModelConfig(Path(config.model))
        find_family(model_config)
        check_layout(model_config, config)
        seed = random.SystemRandom().getrandbits(63) if config.seed is None else config.seed
        device = open_device(config.device, config.dtype, model_config.dtype, 0, seed)
        self.runner = Runner(
            config, model_config, processors, device, Parallel.of(config, 0, connected=False)
        )
        prepare(self.runner)

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of every rank's runner. Returns rank 0's result."""
        return getattr(self.runner, method)(*args)

    def gather(self, method: str, *args: Any) -> list[Any]:
        """The same, returning a result from each attention group."""
        return [self.call(method, *args)]

    def close(self) -> None:
        device = self.runner.device
        del self.runner
        device.release_memory()
