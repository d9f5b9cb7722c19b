"""A family that the package lacks needs only the hooks, and decides for itself which configs it accepts."""

import pytest
import torch
import transformers

from nano_npu import LLM
from nano_npu.checkpoint import Shard
from nano_npu.config import EngineConfig
from nano_npu.layers.dense import MLP, RMSNorm, stored_fused
from nano_npu.model_config import ModelConfig
from nano_npu.models import ARCHITECTURES, check_layout, find_family
from nano_npu.models.llama import Llama, SelfAttention
from nano_npu.models.mistral import Mistral
from tests.support import judge, tiny


class GeGLU(MLP):
    def activate(self, gate_up):
        gate, up = gate_up.chunk(2, dim=1)
        return self.ops.npu_gelu(gate.contiguous(), approximate="tanh") * up


class Gemma(Llama):
    activations = ("gelu_pytorch_tanh",)

    def embed_inputs(self, token_ids, batch):
        return super().embed_inputs(token_ids, batch) * self.config.hidden_size**0.5

    def make_norm(self, weights, size):
        return RMSNorm(weights, size, self.config.rms_norm_eps, zero_centered=True)

    def make_mlp(self, weights, index):
        return GeGLU(weights, self.config.hidden_size, self.config.intermediate_size)


SIZES = {"vocab_size": 300, "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}


def config_in(folder, **values):
    tiny.write_json(folder / "config.json", values)
    return ModelConfig(folder)


def test_a_family_made_of_hooks_gives_transformers_tokens(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "GemmaForCausalLM", Gemma)
    torch.manual_seed(0)
    reference = transformers.GemmaForCausalLM(transformers.GemmaConfig(**SIZES))
    reference.save_pretrained(tmp_path)

    prompt = list(range(3, 30))
    with LLM(tmp_path, dtype="float32", max_num_seqs=1, **judge.STARVED) as llm:
        (result,) = judge.generate(llm, [{"prompt_token_ids": prompt}], 8)
    output = result.outputs[0]
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
    assert output.token_ids == logits.argmax(1).tolist()
    judge.check_logprobs(output.logprobs, logits.log_softmax(1))


def test_a_shard_has_the_same_rows_in_a_fused_layer():
    """As on the second of two ranks, with k split and v whole."""
    layers = {"q": torch.randn(8, 3), "k": torch.randn(4, 3), "v": torch.randn(2, 3)}
    apart = [Shard("q", (8, 3), slice(4, 8)), Shard("k", (4, 3), slice(2, 4)), Shard("v", (2, 3))]
    fused = torch.cat(list(layers.values()))
    for before, after in zip(apart, stored_fused("qkv", apart), strict=True):
        assert (after.weights, after.shape) == ("qkv", fused.shape)
        assert torch.equal(fused[after.rows], layers[before.weights][before.rows])


def test_the_family_says_which_activations_it_refuses(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "GemmaForCausalLM", Gemma)
    with pytest.raises(ValueError, match="'silu' is not supported; use a model with gelu_pytorch_tanh"):
        find_family(config_in(tmp_path, architectures=["GemmaForCausalLM"], hidden_act="silu"))


def test_a_family_with_its_own_mixer_keeps_the_windows_of_its_base(monkeypatch):
    class Own(Mistral):
        def make_mixer(self, layer, index):
            return SelfAttention(layer / "self_attn", self.config)

    monkeypatch.setitem(ARCHITECTURES, "MistralForCausalLM", Own)
    folder = tiny.build("mistral")
    with judge.engine(folder, graph_mode="none") as llm:
        judge.check(folder, judge.generate(llm, [tiny.prompt(20)], 2))


def test_the_family_says_which_heads_must_divide(tmp_path):
    heads = {"num_attention_heads": 4, "linear_num_key_heads": 2}
    layout = EngineConfig(str(tmp_path), tp_size=4)
    check_layout(config_in(tmp_path, architectures=["Qwen3ForCausalLM"], **heads), layout)
    with pytest.raises(ValueError, match=r"linear_num_key_heads=2 over the 4 ranks.*tp_size 1, 2 with"):
        check_layout(config_in(tmp_path, architectures=["Qwen3_5ForCausalLM"], **heads), layout)
