"""Imports point one way, and each kind of knowledge stays at home."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "nano_npu"

# A module may import from its own line and from those below.
EDGE = ["__main__ cli server bench", "llm", "cpu", "text other_engines hub"]
ENGINE = [
    "engine",
    "workers",
    "memory",
    "runner",
    "speculative",
    "graph_runner sampler logits",
    "models",
    "layers",
    "attention",
    "batch",
    "checkpoint",
    "quant",
    "device",
    "operators",
    # These need no torch.
    "scheduler trace",
    "plan",
    "kv_cache",
    "model_config",
    "request",
    "config",
]
LAYERS = EDGE + ENGINE
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}

WITHOUT_TORCH = {"text", "other_engines", "hub", "server", *" ".join(LAYERS[DEPTH["scheduler"] :]).split()}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_names(path):
    """Wherever the import stands: in a function and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"}


def our_imports(module):
    names = [name for name in imported_names(MODULES[module]) if name.startswith("nano_npu.")]
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} & MODULES.keys()


def home(module):
    return module.split(".")[1]


def libraries(module):
    return {name.split(".")[0] for name in imported_names(MODULES[module])}


def test_the_readme_maps_every_module_and_folder():
    listed = re.findall(r"`(\w+)(?:\.py|/)`", (ROOT / "README.md").read_text().split("## The modules")[1])
    assert set(listed) | {"__main__"} == set(map(home, MODULES)) == DEPTH.keys()


def test_imports_point_down():
    pairs = [(module, other) for module in MODULES for other in our_imports(module)]
    assert [(module, other) for module, other in pairs if DEPTH[home(other)] < DEPTH[home(module)]] == []


def test_the_engine_imports_nothing_from_the_edge():
    edge = " ".join(EDGE).split()
    for module in MODULES:
        if home(module) not in edge:
            assert not [other for other in our_imports(module) if home(other) in edge], module


def test_there_is_no_cycle():
    graph = {module: our_imports(module) - {module} for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == MODULES.keys()  # a cycle raises, and is named


def test_libraries_stay_at_home():
    for module in MODULES:
        assert not libraries(module) & {"transformers", "vllm", "sglang", "ray"}, module
        assert "torch_npu" not in libraries(module) or home(module) == "device", module
        if home(module) in WITHOUT_TORCH and module != "nano_npu.text.grammar_processor":
            assert "torch" not in libraries(module), module


@pytest.mark.parametrize("path", [*PACKAGE.glob("*.py"), *PACKAGE.glob("layers/*.py")], ids=module_name)
def test_the_core_names_no_model_family(path):
    text = ast.unparse(ast.parse(path.read_text()))  # a comment may give a family as an example
    text = text.replace("Qwen/Qwen3-0.6B", "")  # an example of a hub name
    text = re.sub(r"\bllama3\b", "", text)  # a `rope_type` in config.json, which any family may use
    assert not re.findall("llama|qwen|deepseek|mixtral|mistral|glm", text.lower())


def test_no_test_imports_another():
    for path in ROOT.glob("tests/**/*.py"):
        assert not [name for name in imported_names(path) if re.match(r"tests\.(\w+\.)*test_", name)], path


def test_tests_reach_into_an_engine_through_one_module():
    for path in ROOT.glob("tests/**/*.py"):
        if path.name != "inside.py":
            assert not re.search(r"engine\.(executor|schedulers|requests)\b", path.read_text()), path
