"""MLA's prolog, which only W8A8 models of the published widths reach."""

import pytest
import torch
import torch_npu

from nano_npu import SamplingParams
from tests.support import fallbacks, quantized, tiny

pytestmark = pytest.mark.usefixtures("values")

WIDTHS = {"hidden_size": 1024, "q_lora_rank": 1536, "num_hidden_layers": 1}


def decode(folder, **options):
    """A prompt and then replayed decodes: the tokens, and the log-probabilities at each new one."""
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=tiny.VOCAB_SIZE)
    graphs = {"graph_mode": "full_decode_only"}
    with quantized.engine(folder, device="npu", quantization="w8a8", **graphs, **options) as llm:
        (result,) = llm.generate({"prompt_token_ids": tiny.prompt(24)}, params)
        assert llm.stats()["graph_replays"] == 5
    (output,) = result.outputs
    rows = [[row[token].logprob for token in range(tiny.VOCAB_SIZE)] for row in output.logprobs]
    return result.prompt_token_ids + output.token_ids, torch.tensor(rows)


@pytest.mark.parametrize("fallback_ops", [[], pytest.param(["npu_mla_prolog_v3"], marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", fallbacks.slow_but(["deepseek_v3", "deepseek_v32"], "deepseek_v32"))
def test_the_prolog_gives_the_references_logits(family, fallback_ops, monkeypatch):
    layouts = set()
    prolog = torch_npu.npu_mla_prolog_v3

    def watched(*args, **kwargs):
        layouts.update(int(torch_npu.get_npu_format(args[position])) for position in (1, 2, 4))
        return prolog(*args, **kwargs)

    monkeypatch.setattr(torch_npu, "npu_mla_prolog_v3", watched)
    sparse = {"index_topk": 128} if family == "deepseek_v32" else {}
    folder = tiny.build(family, real_heads=True, **WIDTHS, **sparse)
    tokens, found = decode(folder, fallback_ops=fallback_ops)
    assert layouts == (set() if fallback_ops else {29})  # NZ
    assert quantized.cosines(found, tiny.logits(folder, tokens)[-7:-1]).min() > 0.995
