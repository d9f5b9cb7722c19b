"""SmolLM3: Llama in which some layers have no rope (NoPE)."""

from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint import Weights
from nano_npu.layers.rope import Rotation
from nano_npu.models.base import Mixer
from nano_npu.models.llama import Llama, SelfAttention


class UnrotatedAttention(SelfAttention):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        return self.core(q.contiguous(), k.contiguous(), v, batch)


class SmolLM3(Llama):
    defaults = Llama.defaults | {"rope_theta": 2e6, "tie_word_embeddings": True, "use_sliding_window": False}

    def lacks_rope(self, index: int) -> bool:
        period = self.config.get("no_rope_layer_interval", 4)
        # Despite the list's name, 1 means rope.
        return self.config.layer_is("no_rope_layers", index, 0, (index + 1) % period == 0)

    slides = lacks_rope

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        if self.lacks_rope(index):
            return UnrotatedAttention(layer / "self_attn", self.config)
        return super().make_mixer(layer, index)
