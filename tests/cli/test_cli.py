import shlex

import pytest

import nano_npu
from nano_npu import cli
from nano_npu.config import EngineConfig
from tests.support.flags import engine_config


def test_defaults_are_the_engines_own():
    assert engine_config("--model m") == EngineConfig("m")
    assert engine_config("""--model m --speculative-config '{"method":"ngram"}'""").num_drafts == 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "no model was given"),
        ("m --max-model 5", "unrecognized arguments: --max-model; did you mean --max-model-len?"),
        ("m --zzz 1 --yyy=2", "unrecognized arguments: --zzz --yyy;"),
        ("m --port.a 1", "unrecognized arguments: --port.a"),
        ("m --hf-overrides.a --trace", "expected one argument"),
        ("m --hf-overrides.a 1 --hf-overrides.a.b 2", "not a JSON object"),
        ("m --dtype int8", "dtype must be one of"),
        ("m --max-model-len long", "max_model_len must be an integer"),
        ("m --nnodes 2", "2 nodes must divide tp_size=1"),
        ("m --tp 2 --nnodes 2", "need the first node's address"),
        ("m --tp 2 --nnodes 2 --master-addr 127.0.0.1", "set NANO_NPU_CLUSTER_KEY"),
        ("m --tp 2 --nnodes 2 --node-rank 2", "--node-rank must be an integer from 0 to 1"),
        ("m -dp 2 -dpl 1 --headless", "the first node serves"),
        ("m -dp 2 -dpl 1 -dpr 1", "add --headless"),
        ("m -dp 3 -dpl 2", "an equal share"),
        ("m -dp 4 -dpl 2 -dpr 1 --headless", "an equal share"),
        ("--model-path m --cuda-graph 4", "unrecognized arguments: --cuda-graph;"),
        ("m --speculative-config ngram", "not a JSON object"),
        ("m --tp 4 --dp 3", "must divide"),
        ("m --port 70000", "port must be"),
        ("m --api-key=", "API key is empty"),
        ("m --tool-call-parser pythonic", "the format pythonic is not supported"),
        ("m --reasoning-parser granite", "the format granite is not supported"),
        ("m --allowed-origins [*]", "is not JSON"),
    ],
)
def test_a_bad_flag_gets_one_line(line, words, capsys, monkeypatch):
    monkeypatch.delenv("NANO_NPU_CLUSTER_KEY", raising=False)
    try:
        status = cli.main(["serve", *line.split()])
    except SystemExit as exit:
        status = exit.code
    (error,) = capsys.readouterr().err.splitlines()
    assert status and words in error


@pytest.mark.parametrize(
    "line",
    [
        "m --api-key=first SECRET",
        "--model m --api-key=first SECRET",
        "m --api-key first -SECRET",
        "m --api-key first --xSECRET",
        "m --apikey SECRET",
        "m --admin-api-key=SECRET",
        "m -api-key SECRET",
        "m '--api-key SECRET'",
        "--model-path m --api=SECRET",
        "m --api-key SECRET ''",
    ],
)
def test_no_error_prints_a_key(line, capsys):
    with pytest.raises(SystemExit, match=r"[12]"):
        raise SystemExit(cli.serve(shlex.split(line)))
    assert "SECRET" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("flags", "variables", "keys"),
    [
        ("", {}, []),
        ("", {"VLLM_API_KEY": "v"}, ["v"]),
        ("", {"VLLM_API_KEY": "v", "NANO_NPU_API_KEY": "n"}, ["n"]),
        ("--api-key a b", {"VLLM_API_KEY": "v"}, ["a", "b"]),
    ],
)
def test_where_the_keys_come_from(flags, variables, keys, monkeypatch):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr("nano_npu.server.launch.run_server", lambda config, server: server)
    assert list(cli.serve(["m", *flags.split()]).api_key) == keys


def test_help_lists_engine_and_server_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["serve", "--help"])
    assert {"--graph-mode", "--max-queue", "--dry-run"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("line", ["--version", "serve --version"])
def test_version(line, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(line.split())
    assert capsys.readouterr().out == f"nano-npu {nano_npu.__version__}\n"
