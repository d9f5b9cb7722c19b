"""Real launch lines of vllm-ascend and SGLang take the devices and requests that they take there."""

import json
import os
import re
import shlex

import pytest

from nano_npu import cli
from tests.support import tiny

DRY_RUN = "--dry-run --load-format dummy --device-memory 128"


@pytest.fixture
def lines(shared):
    return json.loads((shared / "launch-lines/lines.json").read_text())


def arguments(line, models):
    text = line["arguments"].replace("MODELS", str(models)).replace("MODEL", str(models / line["config"]))
    if "--quantization" in text:  # there are no ModelSlim weights here
        text += " --quantization w8a8"
    return shlex.split(f"{text} {DRY_RUN}")


def test_each_line_keeps_its_meaning(lines, shared, monkeypatch):
    monkeypatch.setattr("nano_npu.cli.dry_run.dry_run", lambda config, memory, chip: config)
    for line in lines:
        config = cli.serve(arguments(line, shared / "models"))
        assert (config.tp_size, config.max_num_seqs) == (line["devices"], line["requests"]), line["source"]


@pytest.mark.slow
def test_each_line_for_several_nodes_plans_alone(shared, tmp_path, monkeypatch, capsys):
    """With the models cut to one layer."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("a dry run contacts no one"))
    for line in json.loads((shared / "launch-lines/nodes.json").read_text()):
        config = tiny.read_config(shared / "models" / line["config"])
        config = {key: value[:1] if key.endswith("_types") else value for key, value in config.items()}
        (folder := tmp_path / line["config"]).mkdir(exist_ok=True)
        tiny.write_json(folder / "config.json", config | {"num_hidden_layers": 1})
        status = cli.serve(arguments(line, tmp_path))
        plan = "".join(capsys.readouterr())
        assert status == 0 and f"devices: {line['devices']}\n" in plan, f"{line['source']}\n{plan}"


@pytest.mark.slow
def test_each_line_plans_at_full_size(lines, shared, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for line in lines:
        status = cli.serve(arguments(line, shared / "models"))
        plan = "".join(capsys.readouterr())
        assert status == 0 and f"devices: {line['devices']}\n" in plan, f"{line['source']}\n{plan}"
        assert line["requests"] is None or f"and {line['requests']} may run at once" in plan


@pytest.mark.parametrize("share", [0.7, 1.0])
def test_mem_fraction_static_is_for_weights_and_cache(share, shared, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    config = tiny.read_config(shared / "models/Qwen3-32B") | {"num_hidden_layers": 1}
    tiny.write_json(tmp_path / "config.json", config)
    flags = f"--dry-run --device-memory 10 --disable-cuda-graph --mem-fraction-static {share}"
    assert cli.serve([str(tmp_path), *flags.split()]) == 0
    plan = capsys.readouterr().out
    weights, activations, cache = map(float, re.findall(r"([\d.]+) GiB per device", plan))
    assert activations > 0.5
    assert weights + cache == pytest.approx(min(10 * share, 9.8 - activations), abs=0.02)
    assert plan.startswith("devices: 1\nlayout: 1 attention group of 1\n")
