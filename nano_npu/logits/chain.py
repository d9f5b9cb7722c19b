"""Runs the logits processors over a batch, so that one that fails ends only the request that it failed on."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nano_npu.device import Device
from nano_npu.logits.processors import LogitsProcessor
from nano_npu.plan import ProcessorInput

logger = logging.getLogger(__name__)


class ProcessorChain:
    """A rank's processors, in the order in which they run, and what each keeps for each request."""

    def __init__(self, device: Device, processors: Sequence[LogitsProcessor]) -> None:
        self.device = device
        self.processors = processors
        self.states: dict[int, dict[int, Any]] = defaultdict(dict)  # by request, then by processor

    def apply(self, logits: Tensor, inputs: list[ProcessorInput]) -> dict[int, str]:
        """Change `logits` in place. Returns what went wrong, by sample."""
        errors: dict[int, str] = {}
        for index in sorted({index for user in inputs for index in user.processors}):
            users = [user for user in inputs if index in user.processors]
            self._apply_one(index, logits, users, errors)
        return errors

    def forget(self, request_id: int) -> None:
        for index, state in self.states.pop(request_id, {}).items():
            try:
                self.processors[index].leave(state)
            except Exception:
                logger.exception("a logits processor failed as request %d left", request_id)

    def _apply_one(
        self, index: int, logits: Tensor, users: list[ProcessorInput], errors: dict[int, str]
    ) -> None:
        processor = self.processors[index]
        samples = [user.first_sample + offset for user in users for offset in range(len(user.outputs))]
        rows = self.device.upload(np.array(samples))
        try:
            states = [self._state(index, user) for user in users for _ in user.outputs]
            outputs = [output for user in users for output in user.outputs]
            logits.index_copy_(0, rows, processor.apply(logits.index_select(0, rows), states, outputs))
        except Exception as error:  # a user's code may raise anything
            if len(samples) == 1:
                logger.exception("a logits processor failed for request %d", users[0].request_id)
                errors[samples[0]] = f"the logits processor {type(processor).__name__} failed: {error!r}"
                return
            # Find the rows at fault. One that follows a rejected draft will fail nothing.
            for user in users:
                for sample, output in enumerate(user.outputs, user.first_sample):
                    alone = user._replace(first_sample=sample, outputs=[output])
                    self._apply_one(index, logits, [alone], errors)

    def _state(self, index: int, user: ProcessorInput) -> Any:
        states = self.states[user.request_id]
        if index not in states:
            states[index] = self.processors[index].join(user.params, user.prompt)
        return states[index]
