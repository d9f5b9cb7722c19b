"""Holds a bfloat16 engine's answers against transformers' in float32."""

import torch

from tests.support import tiny


def assert_close(folder, prompt, tokens, logprobs, images=()):
    """Rounding to bfloat16 may swap near-equal tokens or experts, and changes little else."""
    expected = tiny.logits(folder, prompt + tokens, images)[len(prompt) - 1 : -1].log_softmax(1)
    found = torch.tensor([[row[token].logprob for token in range(tiny.VOCAB_SIZE)] for row in logprobs])
    centred = [x - x.mean(1, keepdim=True) for x in (found, expected)]
    cosine = torch.cosine_similarity(*centred)
    assert cosine.median() > 0.999 and cosine.mean() > 0.99
    assert tokens == found.argmax(1).tolist()
    shortfall = expected.amax(1) - expected[range(len(tokens)), tokens]
    assert shortfall.median() == 0 and (shortfall[cosine > 0.999] < 0.1 * expected.std()).all()
