"""A small, readable LLM inference engine for Huawei Ascend NPUs."""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# By default, `import torch` loads torch_npu. Without CANN that fails before we can explain why.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")

if TYPE_CHECKING:
    from nano_npu.llm import LLM
    from nano_npu.logits import LogitsProcessor
    from nano_npu.request import Logprob, SamplingParams
    from nano_npu.text.outputs import CompletionOutput, RequestOutput

__all__ = ["LLM", "CompletionOutput", "LogitsProcessor", "Logprob", "RequestOutput", "SamplingParams"]
_HOMES = {
    "LLM": "llm",
    "CompletionOutput": "text.outputs",
    "LogitsProcessor": "logits",
    "Logprob": "request",
    "RequestOutput": "text.outputs",
    "SamplingParams": "request",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the HTTP process and the benchmark clients never load torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
