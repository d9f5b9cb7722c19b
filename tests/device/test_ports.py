"""A device from outside the package, and definitions that hold on any torch device."""

import ast
import json
from pathlib import Path

import pytest

from nano_npu import bench, cpu, operators
from nano_npu.device import DEVICES, Device, open_device, register_device
from tests.support import inside, judge, tiny
from tests.support.forking import forked_ranks  # noqa: F401
from tests.support.plain_device import Plain

BY_PATH = "tests.support.plain_device:Plain"


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr("nano_npu.device.DEVICES", dict(DEVICES))
    register_device("plain", Plain)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"device": "plain", "tp_size": 2, "enable_expert_parallel": True}),
        ("deepseek_v32", {"device": BY_PATH}),
        *(pytest.param(family, {"device": "plain"}, marks=pytest.mark.slow) for family in tiny.FAMILIES),
    ],
)
def test_a_port_with_only_definitions_gives_transformers_tokens(family, options):
    folder = tiny.build(family)
    with judge.engine(folder, **judge.STARVED, **options) as llm:
        judge.check(folder, judge.generate(llm, judge.related_prompts(), 6))
        assert llm.stats()["graph_replays"] == 0
        assert isinstance(inside.worker(llm).device, Plain)

        seeded = {"temperature": 1, "top_k": 50, "top_p": 0.9, "seed": 3}
        first, second = judge.generate(llm, [[7], [7]], 8, **seeded)
        assert first.outputs[0].token_ids == second.outputs[0].token_ids


def test_it_passes_the_check_without_the_cpus_kernels(tmp_path, monkeypatch):
    for name in operators.__all__:
        monkeypatch.delattr(cpu, name)
    path = tmp_path / "check.json"
    assert bench.main(["check", "--device", "plain", "--tiny", "--tp", "2", "--output-json", str(path)]) == 0
    checks = {row["check"] for row in json.loads(path.read_text())["results"]["checks"]}
    collectives = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "mc2", "mc2 with int8 rows"}
    beside_a_nan = {"the row itself", "the other rows"}
    only_on_a_card = {*operators.MC2_OPERATORS, "npu_mla_prolog_v3"}
    assert (
        checks == {*operators.__all__, "linear", "plain torch", *collectives, *beside_a_nan} - only_on_a_card
    )


def test_no_definition_makes_a_tensor_on_the_host():
    factories = {f"torch.{name}" for name in ("arange", "empty", "eye", "full", "ones", "tensor", "zeros")}
    trees = [ast.parse(path.read_text()) for path in Path(operators.__file__).parent.glob("*.py")]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    made = [ast.unparse(call) for call in calls if ast.unparse(call.func) in factories]
    assert made and [call for call in made if "device=" not in call] == []


def test_ascends_limits_do_not_bind_it(monkeypatch):
    monkeypatch.setenv("NANO_NPU_CHECK", "1")
    with judge.engine(tiny.build("qwen3"), device="plain", **judge.STARVED) as llm:
        judge.check(tiny.build("qwen3"), judge.generate(llm, [[7]], 2))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tpu", "must be one of auto, npu, cpu, plain, or module:Class"),
        ("no_such_module:Chip", "cannot load the device"),
        ("tests.support.plain_device:Other", "cannot load the device"),
        ("json:JSONDecoder", "must be a subclass"),
    ],
)
def test_an_unknown_device_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        open_device(name, "auto", "bfloat16", 0, 0)


@pytest.mark.parametrize(
    ("name", "device_class"), [("auto", Plain), ("a:b", Plain), ("x", int), ("x", Device)]
)
def test_a_bad_registration_is_refused(name, device_class):
    with pytest.raises(ValueError, match="device"):
        register_device(name, device_class)


def test_a_class_that_other_ranks_cannot_import_is_refused():
    class Local(Plain):
        pass

    register_device("local", Local)
    with pytest.raises(ValueError, match=r"the other ranks cannot import the device .*Local"):
        judge.engine(tiny.build("qwen3"), device="local", tp_size=2)
