import argparse

import pytest

from nano_npu import cli
from nano_npu.cli import flags
from nano_npu.config import EngineConfig


def config(line):
    parser = argparse.ArgumentParser()
    flags.add_engine_flags(parser)
    return EngineConfig.from_options(**flags.engine_options(parser.parse_args(line.split())))


def test_other_engines_spellings():
    theirs = (
        "--model-path m --nnodes 1 --tp 16 --dp 4 --context-length 8192 --max-running-requests 432 "
        "--page-size 64 --chunked-prefill-size 512 --mem-fraction-static 0.8 --cuda-graph-bs-decode 1 2 "
        "--cuda-graph-bs-prefill 64 --disable-radix-cache --disable-overlap-schedule --enforce-eager "
        "--attention-backend ascend --mm-attention-backend ascend_attn --enable-dp-attention "
        "--trust-remote-code"
    )
    sizes = {"max_model_len": 8192, "max_num_seqs": 432, "block_size": 64, "max_num_batched_tokens": 512}
    graphs = {"graph_mode": "none", "graph_bs_decode": [1, 2], "graph_bs_prefill": [64]}
    off = {"enable_prefix_caching": False, "overlap": False}
    expected = EngineConfig("m", tp_size=16, dp_size=4, gpu_memory_utilization=0.8, **sizes, **graphs, **off)
    assert config(theirs) == expected


def test_defaults_are_the_engines_own():
    assert config("--model m") == EngineConfig("m")
    assert config('--model m --speculative-config {"method":"ngram"}').num_drafts == 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "no model was given"),
        ("m --max-model 5", "unrecognized arguments"),
        ("m --attention-backend triton", "invalid choice"),
        ("m --nnodes 2", "torchrun"),
        ("m --speculative-config ngram", "not a JSON object"),
        ("m --tp 4 --dp 3", "must divide"),
        ("m --port 70000", "port must be"),
        ("m --api-key=", "API key is empty"),
    ],
)
def test_bad_flags(line, words, capsys):
    try:
        status = cli.main(["serve", *line.split()])
    except SystemExit as exit:
        status = exit.code
    assert status and words in capsys.readouterr().err


def test_help_lists_engine_and_server_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["serve", "--help"])
    assert {"--graph-mode", "--max-queue", "--dry-run"} <= set(capsys.readouterr().out.split())
