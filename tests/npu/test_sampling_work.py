"""What sampling asks of a card, counted on the null device."""

import pytest
import torch

from nano_npu import SamplingParams
from nano_npu.device import open_device
from nano_npu.logits import Penalties, ProcessorInput
from nano_npu.sampler import Sampler, SamplingBatch
from tests.tools.host_cost import QWEN3_0_6B

ROWS = 256


def work(filters, params=None):
    from tests.tools.device_work import COLUMNS, Ledger

    device = open_device("npu", "auto", "bfloat16", 0, 0)
    logits = device.zeros((ROWS, QWEN3_0_6B["vocab_size"]), torch.float32)
    sampling = SamplingBatch(filters)
    if params:
        sampling.processor_inputs = [
            ProcessorInput(row, row, (0,), params, list(range(2048)), []) for row in range(ROWS)
        ]
    with torch.inference_mode(), Ledger(context=0) as ledger:
        Sampler(device, [Penalties(None, device)]).sample(logits, sampling)
    return {name: row[COLUMNS.index("MB")] for name, row in ledger.work.items()}


@pytest.mark.parametrize(
    ("filters", "params"),
    [
        ([(0.7, 20, 0.8, 0.0)] * (ROWS - 1) + [(0.0, 0, 1.0, 0.0)], None),
        ([(0.0, 0, 1.0, 0.0)] * ROWS, SamplingParams(repetition_penalty=1.1, presence_penalty=0.5)),
    ],
    ids=["top-k with top-p", "a penalty"],
)
def test_the_logits_cross_memory_at_most_twice(filters, params):
    megabytes = sum(work(filters, params).values())
    print(f"{megabytes:.0f} MB")
    assert 155 < megabytes < 330  # the logits are 156 MB


def test_a_greedy_row_beside_top_p_never_reaches_the_operator():
    operators = work([(0.7, 0, 0.8, 0.0)] * (ROWS - 1) + [(0.0, 0, 1.0, 0.0)])
    assert "sort" in operators and "npu_top_k_top_p" not in operators
