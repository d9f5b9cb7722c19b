"""From hidden states to MLA's queries and cached latents, by as few operators as the model allows.

There are N heads. A token caches a latent of size C and a rotated key of size R.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nano_npu.attention import LatentAttention, LatentQueries, SparseAttention
from nano_npu.batch import Batch
from nano_npu.layers.dense import RMSNorm
from nano_npu.layers.rope import Rotation
from nano_npu.operators.latent import fits_mla_prolog
from nano_npu.quant import Activations, DynamicLinear, Linear, Quantized, as_int8


class Projection(NamedTuple):
    """A down-projection to a latent, and the latent's norm."""

    linear: Linear
    norm: RMSNorm


@dataclass
class LatentInputs:
    """Caches each token's latent and rotated key, and returns its queries and the latent that they came from.

    `q_down` is None in a model whose queries come straight from the hidden states.
    """

    core: LatentAttention | SparseAttention
    q_down: Projection | None
    q_up: Linear
    kv_down: Projection
    is_interleaved: bool

    def __call__(self, x: Tensor, rotate: Rotation, batch: Batch) -> tuple[LatentQueries, Activations]:
        self._cache(self.kv_down.linear(x), rotate, batch)

        q_latent = x
        if self.q_down:
            q_latent = self.q_down.norm(self.q_down.linear(x))
        spec = self.core.spec
        queries = self.q_up(q_latent).unflatten(1, (spec.num_heads, -1))
        q = queries[..., : -spec.rope_dim]
        q_rope = self._rotated(queries[..., -spec.rope_dim :], rotate)
        return LatentQueries(q, q_rope), q_latent

    def _rotated(self, x: Tensor, rotate: Rotation) -> Tensor:
        return rotate.interleaved(x) if self.is_interleaved else rotate(x)

    def _cache(self, kv: Tensor, rotate: Rotation, batch: Batch) -> None:
        """kv is [T, C + R]."""
        norm = self.kv_down.norm
        ops = norm.ops
        latent_cache, rope_cache = self.core.cache[:2]
        if self.is_interleaved and norm.bias is None:  # the fused operator has only this rope, and no bias
            ops.npu_kv_rmsnorm_rope_cache(
                kv[:, None, None],
                norm.weight,
                rotate.cos[0, :, None],
                rotate.sin[0, :, None],
                batch.int64_slots,
                rope_cache,
                latent_cache,
                epsilon=norm.eps,
                cache_mode="PA",  # paged
            )
            return

        spec = self.core.spec
        latent, k_rope = kv[:, None].split([spec.latent_dim, spec.rope_dim], dim=2)
        slots = batch.on_device.slot_mapping
        ops.npu_scatter_nd_update_(latent_cache.flatten(0, 1), slots, norm(latent))
        ops.npu_scatter_nd_update_(rope_cache.flatten(0, 1), slots, self._rotated(k_rope, rotate))


class Prolog:
    """`LatentInputs` as one operator, which also absorbs the queries. It shares the layers' weights."""

    def __init__(self, inputs: LatentInputs) -> None:
        assert inputs.q_down
        self.inputs = inputs
        self.q_norm = inputs.q_down.norm
        self.kv_norm = inputs.kv_down.norm
        self.layers = _int8_layers(inputs)

    @staticmethod
    def fits(inputs: LatentInputs) -> bool:
        """Return whether the operator can be used.

        It takes no bias, and only NZ weights: int8 layers on an NPU.
        """
        device = inputs.core.device
        layers = _int8_layers(inputs)
        if not (inputs.q_down and inputs.is_interleaved and len(layers) == 3):  # all three are int8
            return False
        lacks_a_kernel = device.table.defined & {"npu_mla_prolog_v3", "npu_quant_matmul"}
        if not device.limited or lacks_a_kernel:
            return False
        parts: list[DynamicLinear | RMSNorm] = [*layers, inputs.q_down.norm, inputs.kv_down.norm]
        if any(part.bias is not None for part in parts):
            return False
        hidden_size, q_rank = layers[0].weight.shape
        num_heads, key_dim, _ = inputs.core.up.to_keys.shape
        return fits_mla_prolog(device.dtype, hidden_size, q_rank, num_heads, key_dim)

    def __call__(self, x: Tensor, rotate: Rotation, batch: Batch) -> tuple[LatentQueries, Activations]:
        inputs = self.inputs
        core = inputs.core
        if not core.absorbs_all(batch):  # long prompts need queries that are not absorbed
            return inputs(x, rotate, batch)

        q_down, q_up, kv_down = self.layers
        latent_cache, rope_cache = core.cache[:2]
        tokens = as_int8(core.device.ops, x)
        q, q_rope, _, q_latent, q_scale = core.device.ops.npu_mla_prolog_v3(
            tokens.values,
            q_down.weight,
            q_up.weight,
            core.up.to_keys,
            kv_down.weight,
            self.q_norm.weight,
            self.kv_norm.weight,
            rotate.sin[0, :, 0],  # before cos, unlike everywhere else
            rotate.cos[0, :, 0],
            latent_cache,
            rope_cache,
            cache_index=batch.int64_slots,
            dequant_scale_x=tokens.scale[:, None],
            dequant_scale_w_dq=q_down.scale[None],
            dequant_scale_w_uq_qr=q_up.scale[None],
            dequant_scale_w_dkv_kr=kv_down.scale[None],
            rmsnorm_epsilon_cq=self.q_norm.eps,
            rmsnorm_epsilon_ckv=self.kv_norm.eps,
            query_norm_flag=True,  # return the query latent too, for an indexer
            weight_quant_mode=2,  # the input and all three matrices are int8
        )
        return LatentQueries(q, q_rope, is_absorbed=True), Quantized(q_latent, q_scale[:, 0])


def _int8_layers(inputs: LatentInputs) -> list[DynamicLinear]:
    """Return those of the three projections (two for q, one for kv) that are int8 with per-token scales."""
    q_down = inputs.q_down.linear if inputs.q_down else None
    layers = [q_down, inputs.q_up, inputs.kv_down.linear]
    return [layer for layer in layers if isinstance(layer, DynamicLinear)]
