"""What a new format, family or fused operator builds on."""

import pytest
import torch
from safetensors.torch import save_file
from tqdm import tqdm

from nano_npu import quant
from nano_npu.checkpoint import ExpertNames, Shard, Weights, matrices, read_matrix
from nano_npu.checkpoint.base import Format, TensorInfo
from nano_npu.checkpoint.files import SafetensorsCheckpoint
from nano_npu.cli.meta_device import MetaCheckpoint
from nano_npu.device import open_device
from nano_npu.device.parallel import Parallel
from nano_npu.layers.dispatch import ExpertGroups
from nano_npu.layers.moe import MoE, softmax_router
from nano_npu.model_config import ModelConfig
from nano_npu.quant import ConcatLinear
from tests.support import judge, tiny


@pytest.fixture(scope="module")
def device():
    return open_device("cpu", "float32", "bfloat16", 0, 0)


class Transposed(Format):
    """A made-up tool, which stores each `*_proj` as `qweight` [K, N] in int8 and `scales` [N]."""

    name = "transposed"

    @classmethod
    def detect(cls, config):
        return cls() if config.get("quantization_config", {}).get("quant_method") == cls.name else None

    def stores(self, layer):
        return layer.has("qweight")

    def read(self, shard, static_inputs):
        n, k = shard.shape
        weight = (shard.weights / "qweight").read([k, n], shard.columns, shard.rows).T
        scale = (shard.weights / "scales").read([n], shard.rows).float()
        return quant.Matrix(shard.weights.name, quant.W8A16, weight, scale=scale[:, None])

    def declared_scheme(self, layer):
        return quant.W8A16 if layer.endswith("_proj") else quant.FLOAT

    def expected_tensors(self, layer, shape):
        return {"qweight": TensorInfo(shape[::-1], "I8")}


def test_a_format_is_a_class_and_a_line_in_the_table(device, tmp_path, monkeypatch):
    source = tiny.build("qwen3_moe")
    stored = tiny.read_weights(source)
    dequantized = dict(stored)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        weight = stored.pop(name).float()
        scale = weight.abs().amax(1) / 127
        integers = (weight / scale[:, None]).round().to(torch.int8)
        stored[name.replace(".weight", ".qweight")] = integers.T.contiguous()
        stored[name.replace(".weight", ".scales")] = scale
        dequantized[name] = integers * scale[:, None]
    folder = tiny.copy(source, tmp_path / "quantized")
    floats = tiny.copy(source, tmp_path / "floats")
    tiny.write_weights(folder, stored)
    tiny.write_weights(floats, dequantized)
    announcement = {"quantization_config": {"quant_method": Transposed.name}}
    tiny.write_json(folder / "config.json", tiny.read_config(source) | announcement)

    with pytest.raises(ValueError, match="is quantised as transposed"):
        judge.engine(folder)
    monkeypatch.setattr(matrices, "FORMATS", (Transposed, *matrices.FORMATS))
    with judge.engine(folder, graph_mode="none") as llm:
        judge.check(floats, judge.generate(llm, [tiny.prompt(9)], 4))

    dry = Weights(MetaCheckpoint(ModelConfig(folder)), device, Parallel())
    matrix = read_matrix(Shard(dry / "model.layers.0.self_attn.q_proj", (128, 64), rows=slice(0, 32)))
    assert (matrix.scheme, matrix.weight.dtype, matrix.weight.shape) == (quant.W8A16, torch.int8, (32, 64))
    assert read_matrix(Shard(dry / "lm_head", (128, 64))).scheme == quant.FLOAT


def test_a_family_gives_the_names_and_width_of_its_experts(device, tmp_path):
    source = tiny.build("qwen3_moe")
    names = ExpertNames(gate="w1", up="w3", down="w2")
    tensors = tiny.read_weights(source)
    for usual, name in zip(ExpertNames(), names, strict=True):
        tensors = {key.replace(usual, name): tensor for key, tensor in tensors.items()}
    renamed = tiny.copy(source, tmp_path)
    tiny.write_weights(renamed, tensors)
    settings = tiny.read_config(source)
    width = settings.pop("moe_intermediate_size")
    tiny.write_json(renamed / "config.json", settings)

    x = torch.randn(8, ModelConfig(source).hidden_size)
    layout = ExpertGroups(counts=torch.ones(8, dtype=torch.int64), scale=None)  # a row for each expert

    def outputs(folder, **options):
        config = ModelConfig(folder)
        mlp = (
            Weights(SafetensorsCheckpoint(config, tqdm(disable=True)), device, Parallel())
            / "model.layers.0.mlp"
        )
        moe = MoE(mlp / "experts", config, softmax_router(mlp / "gate", config, True), **options)
        (experts,) = moe.experts.runs
        return experts.down(experts.activate(x, layout), layout.counts)

    assert torch.equal(outputs(renamed, expert_names=names, width=width), outputs(source))


def test_a_tensor_of_any_kind_is_read_as_a_copy(tmp_path):
    stored = {
        "scalar": torch.tensor(2.5, dtype=torch.bfloat16),
        "empty": torch.empty(0, 3),
        "fp8": torch.randn(3, 5).to(torch.float8_e4m3fn),
        "mask": torch.tensor([True, False]),
    }
    save_file(stored, tmp_path / "model.safetensors")
    tiny.write_json(tmp_path / "config.json", tiny.read_config(tiny.build("llama")))
    checkpoint = SafetensorsCheckpoint(ModelConfig(tmp_path), tqdm(disable=True))
    for name, expected in stored.items():
        checkpoint.read(name, expected.shape, ()).zero_()
        actual = checkpoint.read(name, expected.shape, ())
        assert actual.dtype == expected.dtype and torch.equal(actual.float(), expected.float())


def test_a_layer_takes_int8_with_its_scale(device):
    def layer(option):
        matrix = quant.Matrix("layer", quant.FLOAT, torch.randn(32, 64))
        return quant.make_linear(quant.quantize(matrix, option, device), device)

    x = torch.randn(5, 64)
    dynamic = layer("w8a8")
    for linear in (dynamic, ConcatLinear([dynamic, layer("w8a8")])):
        assert linear.takes_int8
        assert torch.equal(linear(quant.as_int8(device.ops, x)), linear(x))
    assert not ConcatLinear([dynamic, layer("w8a16")]).takes_int8


def test_a_static_layer_takes_int8_made_with_its_factor_and_offset(device):
    weight = torch.randint(-127, 128, (32, 64), dtype=torch.int8)
    matrix = quant.Matrix("layer", quant.STATIC, weight, scale=torch.rand(32, 1), input_range=(1 / 32, 5))
    layer = quant.make_linear(matrix, device)
    x = torch.randn(5, 64)
    as_int8 = (x * layer.input_factor + layer.input_offset).round().clamp(-128, 127).to(torch.int8)
    assert torch.equal(layer(as_int8), layer(x))
