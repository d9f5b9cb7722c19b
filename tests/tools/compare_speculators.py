"""Compare our drafts with the forward pass of the `speculators` library, for tiny heads that it writes.

The library (0.9) needs many packages, so this is not in CI. Install it in an environment of its own, and run
`python -m tests.tools.compare_speculators`.
"""

import sys
import tempfile
import warnings
from importlib import import_module
from unittest import mock

import torch
from speculators import SpeculatorModel
from transformers import AutoConfig

from nano_npu.config import SpeculativeConfig
from tests.support import heads, judge, tiny

PROMPT = tiny.prompt(20)
BLOCK_SIZE = 5
WINDOW = {"sliding_window": 2048, "use_sliding_window": True}  # the trainer's default
# Our window moves on with each draft, as vLLM's does, but the library's stays where the first draft has it.
# So a window that is shorter than the text is compared for one draft only.
EAGLE3 = {"norm_before_residual": False, "ttt_steps": 3}
# The method, the arguments of the library's trainer, and changes to the config of the head's layers.
CASES = [
    ("eagle3", {}, {"model_type": "llama"}),
    ("eagle3", {"norm_before_residual": True, "target_layer_ids": [1, 3, 8]}, {}),
    ("eagle3", {"fc_norm": True, "norm_output": True, "draft_vocab_size": tiny.VOCAB_SIZE}, {}),
    ("eagle3", {"norm_before_fc": True, "target_layer_ids": [0, 6]}, {"model_type": "llama"}),
    ("eagle3", {}, WINDOW | {"layer_types": ["sliding_attention"]}),
    ("eagle3", {"ttt_steps": 1}, WINDOW | {"sliding_window": 6, "layer_types": ["sliding_attention"]}),
    ("dflash", {}, {}),
    ("dflash", {"draft_vocab_size": tiny.VOCAB_SIZE, "sample_from_anchor": True}, {"attention_bias": True}),
    ("dflash", {}, WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    ("dspark", {"target_layer_ids": [1, 3, 5, 8]}, {}),
    ("dspark", {"draft_vocab_size": tiny.VOCAB_SIZE, "sample_from_anchor": False}, {}),
    ("dspark", {}, WINDOW | {"layer_types": ["sliding_attention"] * 2}),
]


def write_head(folder, target, method, arguments, changes):
    """Save a random head with the library, and return it as the library loads it."""
    depth = 1 if method == "eagle3" else 2
    layers = AutoConfig.for_model(**tiny.config("qwen3", num_hidden_layers=depth, rope_theta=500.0) | changes)
    arguments = {
        "verifier_name_or_path": str(target),
        "draft_vocab_size": 200,
        "draft_attn_impl": "eager",
        "block_size": BLOCK_SIZE,
        "mask_token_id": 3,
        "markov_rank": 16,
        **EAGLE3,
        **arguments,
    }
    kept = torch.randperm(tiny.VOCAB_SIZE)[: arguments["draft_vocab_size"]].sort().values
    t2d, d2t = torch.isin(torch.arange(tiny.VOCAB_SIZE), kept), kept - torch.arange(len(kept))
    head = SpeculatorModel.registry[method].from_training_args(layers, t2d, d2t, **arguments)
    for name, weight in head.named_parameters():
        if weight.requires_grad:
            noise = torch.randn_like(weight)
            weight.data = 1 + noise / 4 if "norm" in name else noise / weight.shape[-1] ** 0.5
            if "q_norm" in name or "markov_w1" in name:  # or else all masks would give the same few drafts
                weight.data *= 4
    head.save_pretrained(folder)

    config = type(head.config).from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return SpeculatorModel.from_pretrained(folder, config=config).float().eval(), kept


def target_states(target, tokens, layer_ids):
    """The inputs of those layers, and of the final norm. transformers returns the last state normalised."""
    model, last = tiny.reference(target), []
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: last.extend(inputs)):
        states = [*model(tokens, use_cache=False, output_hidden_states=True).hidden_states[:-1], *last]
    return torch.cat([states[index] for index in layer_ids], dim=-1), states[-1]


@torch.no_grad()
def their_drafts(head, method, target, known, drafts):
    """The forward pass is for training, so it reads each earlier draft from its input.

    It is given ours. If every draft agrees, its own chain would have been the same.
    """
    newest = len(known) - 1
    tokens = torch.tensor([known + drafts + [0] * BLOCK_SIZE])
    states, last = target_states(target, tokens, head.target_layer_ids)
    documents = torch.zeros_like(tokens)
    if method == "eagle3":
        steps = head(states[:, :-1], tokens[:, 1:], documents[:, 1:], ttt_steps=len(drafts))
        return torch.stack(steps)[:, 0, newest - 1]

    anchors = torch.arange(tokens.shape[1])[None] == newest
    core = import_module(f"speculators.models.{method}.core")
    with mock.patch.object(core, "compute_metrics", return_value=(None, None)) as metrics:
        head(states, tokens, anchors, last, documents, max_anchors=1)
    logits = metrics.call_args.args[0]
    return logits[0, 0 if head.config.sample_from_anchor else 1 :].argmax(1)[: len(drafts)]


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    target = tiny.build("qwen3", num_hidden_layers=8)
    num_wrong = 0
    for method, arguments, changes in CASES:
        with tempfile.TemporaryDirectory() as folder:
            head, model_token_ids = write_head(folder, target, method, arguments, changes)
            (proposal,) = head.config.speculators_config.proposal_methods
            speculative = SpeculativeConfig(method, proposal.speculative_tokens, folder)
            found = heads.drafts_of(target, speculative, PROMPT, **judge.STARVED)
        pairs = [
            (ours, int(model_token_ids[theirs]))
            for known, drafts in found
            for ours, theirs in zip(drafts, their_drafts(head, method, target, known, drafts), strict=True)
        ]
        num_equal = sum(ours == theirs for ours, theirs in pairs)
        num_wrong += len(pairs) - num_equal
        print(f"{num_equal} of {len(pairs)} equal, {len(set(pairs))} distinct:", method, arguments, changes)
    sys.exit(num_wrong > 0)


if __name__ == "__main__":
    main()
