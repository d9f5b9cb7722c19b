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
        ("m --nnodes 2", "torchrun"),
        ("m --speculative-config ngram", "not a JSON object"),
        ("m --tp 4 --dp 3", "must divide"),
        ("m --port 70000", "port must be"),
        ("m --api-key=", "API key is empty"),
        ("m --tool-call-parser pythonic", "the format pythonic is not supported"),
        ("m --reasoning-parser granite", "the format granite is not supported"),
        ("m --allowed-origins [*]", "is not JSON"),
    ],
)
def test_a_bad_flag_gets_one_line(line, words, capsys):
    try:
        status = cli.main(["serve", *line.split()])
    except SystemExit as exit:
        status = exit.code
    (error,) = capsys.readouterr().err.splitlines()
    assert status and words in error


def test_help_lists_engine_and_server_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["serve", "--help"])
    assert {"--graph-mode", "--max-queue", "--dry-run"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("line", ["--version", "serve --version"])
def test_version(line, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(line.split())
    assert capsys.readouterr().out == f"nano-npu {nano_npu.__version__}\n"
