"""vLLM's and SGLang's options keep their meanings."""

import pytest

from nano_npu import LLM, cli
from nano_npu.cli.nodes import run_node
from nano_npu.config import EngineConfig
from nano_npu.other_engines import Nodes, table, translate
from tests.support import tiny
from tests.support.flags import engine_config
from tests.support.serving import ROOT
from tests.tools import flag_tables


def drafts(method, count, **more):
    return {"speculative_config": {"method": method, "num_speculative_tokens": count, **more}}


MEANINGS = {
    "--nnodes 1 --tp 16 --dp 4 --context-length 8192 --max-running-requests 432 --page-size 64": {
        "tp_size": 16,
        "dp_size": 4,
        "max_model_len": 8192,
        "max_num_seqs": 432,
        "block_size": 64,
    },
    "--disable-radix-cache --disable-overlap-schedule": {"enable_prefix_caching": False, "overlap": False},
    "--no-async-scheduling --no-enable_prefix_caching": {"enable_prefix_caching": False, "overlap": False},
    "-q ascend --dtype half --load-format safetensors": {"quantization": "modelslim", "dtype": "float16"},
    "--max_model_len=32k --max-num-batched-tokens 1.5K": {
        "max_model_len": 32000,
        "max_num_batched_tokens": 1536,
    },
    "--max-model-len -1 --pipeline-parallel-size 1 --kv-cache-dtype auto --tokenizer m/": {},
    """--rope-scaling '{"factor": 4}' --hf-overrides.text_config.x_y 1""": {
        "hf_overrides": {"rope_scaling": {"factor": 4}, "text_config": {"x_y": 1}}
    },
    # Layouts
    "-dp 4 -tp 2 --max-num-seqs 16": {"tp_size": 8, "dp_size": 4, "max_num_seqs": 64},
    "--data-parallel-size 2 --data-parallel-size-local 2": {"tp_size": 2, "dp_size": 2},
    "--data-parallel-size 2 --tp-size 8": {"tp_size": 8, "dp_size": 2},
    "-dp 4 -tp 8 --max-num-seqs 16 --enable-dp-attention": {"tp_size": 8, "dp_size": 4, "max_num_seqs": 16},
    "-tp 8 --dp-size 4 --max-num-seqs 16": {"tp_size": 8, "dp_size": 4, "max_num_seqs": 16},
    "--tp 4 --attn-dp-size 2 --chunked-prefill-size 2Ki --disable-decode-cuda-graph": {
        "tp_size": 4,
        "dp_size": 2,
        "max_num_batched_tokens": 1024,
        "graph_mode": "none",
    },
    "--context-len 64 --max-running=8 --moe-dense 1": {"max_model_len": 64, "max_num_seqs": 8},
    "--tp 4 --ep 4": {"tp_size": 4, "enable_expert_parallel": True},
    "--tp 4 --ep-size 1 --moe-a2a-backend none": {"tp_size": 4},
    "--tp 4 --moe-a2a-backend deepep": {"tp_size": 4, "enable_expert_parallel": True},
    "--deepep-mode normal --base-gpu-id 4": {"moe_dispatch": "all_to_all", "first_device": 4},
    "--all2all-backend allgather_reducescatter --deepep-mode auto": {"moe_dispatch": "all_gather"},
    # Of two ways to give one option, the later wins
    "--tensor-parallel-size 2 --tp-size 4": {"tp_size": 4},
    "--tp 4 -tp=2": {"tp_size": 2},
    "--chunked-prefill-size 64 --max-num-batched-tokens 32 -O3": {"max_num_batched_tokens": 32},
    "--enable-prefix-caching --disable-radix-cache --disable-overlap-schedule --overlap": {
        "enable_prefix_caching": False
    },
    # Sizes
    "--tp 4 --dp 4 --chunked-prefill-size 512": {"tp_size": 4, "dp_size": 4, "max_num_batched_tokens": 512},
    "--tp 4 --dp 4 --chunked-prefill-size 512 --enable-dp-attention": {
        "tp_size": 4,
        "dp_size": 4,
        "max_num_batched_tokens": 128,
    },
    "--chunked-prefill-size 4096 --max-prefill-tokens 2048": {"max_num_batched_tokens": 4096},
    "--chunked-prefill-size -1 --max-prefill-tokens 458880": {},
    "--mem-fraction-static 0.8": {"weights_and_cache_share": 0.8, "gpu_memory_utilization": 0.98},
    "--max-total-tokens 1000": {"num_blocks": 8},
    "--max-total-tokens 1M --page-size 100": {"num_blocks": 10000, "block_size": 100},
    "--device-memory-utilization 0.5": {"gpu_memory_utilization": 0.5},
    # Images
    "--limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video 0": {"max_images": 2},
    "--limit-mm-per-prompt.image.count 3 --limit-mm-per-prompt.image.width 64": {"max_images": 3},
    "--limit-mm-data-per-request.image 0": {"max_images": 0},
    "--language-model-only --limit-mm-per-prompt.image 2": {"max_images": 0},
    "--tokenizer-mode deepseek_v32 --structured-outputs-config.backend xgrammar": {},
    # Graphs
    "--cuda-graph-bs 1 2 --cuda-graph-bs-prefill 64": {"graph_bs_decode": [1, 2], "graph_bs_prefill": [64]},
    "--cuda-graph-max-bs 40": {"graph_bs_decode": [1, 2, 4, 8, 16, 32, 40]},
    "--enforce-eager -cc.cudagraph_mode=FULL": {"graph_mode": "none"},
    """-cc '{"cudagraph_mode": "PIECEWISE"}' -cc.max_cudagraph_capture_size 3""": {
        "graph_mode": "piecewise",
        "graph_bs_decode": [1, 2, 3],
        "graph_bs_prefill": [1, 2, 3],
    },
    """-cc '{"cudagraph_capture_sizes": [4, 8, 30]}' -sc.method mtp""": {
        "graph_bs_decode": [1, 2, 8],
        "graph_bs_prefill": [4, 8, 30],
        **drafts("mtp", 3),
    },
    # Drafts
    """-sc '{"method": "qwen3_5_mtp", "num_speculative_tokens": 2, "enforce_eager": true}'""": drafts(
        "mtp", 2
    ),
    """-sc '{"model": "a/B-Eagle3", "draft_tensor_parallel_size": 1}'""": drafts(
        "eagle3", 3, model="a/B-Eagle3"
    ),
    "--speculative-algorithm NEXTN --speculative-num-steps 2 --speculative-eagle-topk 1": drafts("mtp", 2),
    "--speculative-algorithm EAGLE --speculative-draft-model-path m": drafts("mtp", 3),
    "--speculative-algorithm EAGLE3 --speculative-draft-model-path h": drafts("eagle3", 3, model="h"),
    "--speculative-algorithm NGRAM --speculative-num-draft-tokens 6": drafts("ngram", 5),
    "--spec-method dspark --spec-model h --spec-tokens 7": drafts("dspark", 7, model="h"),
    "--speculative-algorithm DFLASH --speculative-draft-model-path h --speculative-num-steps 1 "
    "--speculative-dflash-block-size 8": drafts("dflash", 7, model="h"),
    "--speculative-algorithm DSPARK --speculative-draft-model-path h "
    "--speculative-dspark-block-size 7": drafts("dspark", 7, model="h"),
}


@pytest.mark.parametrize("line", MEANINGS)
def test_meanings_carry_over(line):
    assert engine_config(f"--model-path m {line}") == EngineConfig.from_options("m", **MEANINGS[line])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--enable-lora", "--enable-lora is refused: LoRA is not supported .* --adapter"),
        ("-pp 2", "pipeline parallelism is not supported"),
        ("--disaggregation-mode prefill", "prefill-decode disaggregation"),
        ("--kv-transfer-config {}", "prefill-decode disaggregation"),
        ("--speculative-algorithm NEXTN --speculative-eagle-topk 4", "a tree of drafts"),
        ("-sc.method mtp -sc.speculative_token_tree [[0],[1]]", "a tree of drafts"),
        ("--speculative-algorithm EAGLE --speculative-draft-model-path h", "EAGLE drafts are not supported"),
        ("-sc.method suffix", "suffix drafts are not supported"),
        ("-sc.method ngram -sc.num_speculative_token 2", "did you mean 'num_speculative_tokens'"),
        ("-dp 4 --data-parallel-size-local 2", "torchrun --nnodes 2"),
        ("--nnodes 2 -dp 4 -dpl 1", "needs 4 nodes"),
        ("--nnodes 4 -dp 2 -dpl 1 -dpr 1 --headless", "add --node-rank"),
        ("--spec-tokens 2 -sc.method mtp -sc.num_speculative_tokens 3", "give only one"),
        ("--limit-mm-per-prompt image=1", "must be a JSON object"),
        ("--structured-outputs-config.disable_any_whitespace true", "only its backend"),
        ("--tokenizer-mode mistral", "Hugging Face's format"),
        ("--chat-template-content-format openai", "as one string"),
        ("--stream-output", "repeats all the output"),
        ("--tp 4 --ep 2", "must equal tp_size"),
        ("--tokenizer other", "read from the model's folder"),
        ("--kv-cache-dtype fp8", "quantised cache"),
        ("--enable-prefill-context-parallel", "context parallelism"),
        ("--speculative-accept-threshold-acc 0.5", "only as the model itself"),
        ("--enforce-eager --graph-mode full", "give only one"),
        ("-tp two", "--tensor-parallel-size must be an integer"),
        ("-dp 0", "--data-parallel-size must be an integer"),
        ("-cc FULL", "must be a JSON object"),
        ("-cc.cudagraph_mode 1", "cudagraph_mode must be one of"),
        ("-cc.cudagraph_capture_sizes 4", "must be a list"),
    ],
)
def test_refusals_say_why(line, words):
    with pytest.raises(ValueError, match=words):
        engine_config(f"--model m {line}")


@pytest.mark.parametrize(("method", "block_size"), [("dflash", 8), ("dspark", 7)])
def test_a_block_heads_config_gives_its_method_and_size(method, block_size, tmp_path):
    config = {"architectures": [f"{method.upper()}DraftModel"], "block_size": block_size}
    tiny.write_json(head := tmp_path / "config.json", config)
    expected = EngineConfig.from_options("m", **drafts(method, 7, model=str(head.parent)))
    sglang = f"--speculative-algorithm {method.upper()} --speculative-draft-model-path {head.parent}"
    assert engine_config(f"--model m {sglang}") == expected
    assert engine_config(f"--model m --spec-model {head.parent} --spec-tokens 7") == expected


def test_a_speculators_head_gives_its_method_its_size_and_its_model(tmp_path):
    settings = {"verifier": {"name_or_path": "m"}, "proposal_methods": [{"speculative_tokens": 5}]}
    config = {"speculators_model_type": "dspark", "speculators_config": settings}
    tiny.write_json(tmp_path / "config.json", config)
    expected = EngineConfig.from_options("m", **drafts("dspark", 5, model=str(tmp_path)))
    assert engine_config(f"--model m -sc.model {tmp_path}") == expected
    assert engine_config(f"--model {tmp_path}") == expected
    assert engine_config(f"--model {tmp_path} --spec-tokens 2").num_drafts == 2


@pytest.mark.parametrize(
    ("line", "nodes"),
    [
        ("--tp 8 --nnodes 4 --node-rank 3 --dist-init-addr a:5", (4, 3, "a:5")),
        ("-tp 8 --nnodes 2 --node-rank 1 --master-addr a --headless", (2, 1, "a:29501")),
        ("-tp 2 -dp 4 -dpl 2 -dpa a -dpp 5", (2, 0, "a:5")),
        ("-dp 8 -dpl 2 -dpr 4 -dpa a --headless", (4, 2, "a:29550")),
    ],
)
def test_flags_for_several_nodes(line, nodes, monkeypatch):
    monkeypatch.setattr("nano_npu.cli.run_node", lambda nodes, num_devices, *_: (nodes, num_devices))
    assert cli.serve(["m", *line.split()]) == (nodes, 8)


def test_torchrun_waits_for_the_open_requests(monkeypatch):
    environment = {"NANO_NPU_CLUSTER_KEY": "a long secret, of this test alone"}
    monkeypatch.setattr("torch.distributed.run.run", lambda args: None)
    monkeypatch.setattr("os.environ", environment)
    run_node(Nodes(2, 0, "127.0.0.1:1"), 2, 120.0, [])
    assert int(environment["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) > 120


def test_what_has_no_effect_is_named_in_one_line(caplog):
    line = "--distributed_executor_backend mp --limit-mm-per-prompt.video 1 -cc.level 3 --trust-remote-code"
    assert engine_config(f"--model m {line}") == EngineConfig("m")
    (message,) = caplog.messages
    assert set(message.split(": ")[1].split(", ")) == {
        "--distributed-executor-backend",
        "--limit-mm-per-prompt.video",
        "--compilation-config.level",
        "--trust-remote-code",
    }


def test_keywords_go_through_the_same_table(caplog):
    theirs = {"tensor_parallel_size": 2, "data_parallel_size": 2, "context_length": 64, "swap_space": 4}
    assert translate(theirs | {"enable_lora": False}) == {"tp_size": 4, "dp_size": 2, "max_model_len": 64}
    assert caplog.messages[0].endswith(": swap_space")
    with pytest.raises(ValueError, match="give only one"):  # keywords have no order
        translate({"tensor_parallel_size": 2, "tp_size": 4})


def test_llm_opens_the_device_that_base_gpu_id_names(monkeypatch):
    def open_device(name, dtype, model_dtype, index, *_):
        raise ValueError(f"asked for device {index}")

    monkeypatch.setattr("nano_npu.workers.worker.open_device", open_device)
    with pytest.raises(ValueError, match="asked for device 4"):
        LLM(tiny.build("llama"), base_gpu_id=4)


def test_the_servers_options(monkeypatch):
    monkeypatch.setattr("nano_npu.server.launch.run_server", lambda config, server: server)
    line = "m --tool-call-parser qwen25 --reasoning-parser deepseek-r1 --max-queued-requests 9"
    line += " --default-chat-template-kwargs.enable_thinking false --profiler-config.torch_profiler_dir p"
    server = cli.serve([*line.split(), "--allowed-origins", '["http://a", "http://b"]'])
    assert (server.tool_call_format, server.reasoning, server.max_waiting) == ("hermes", True, 9)
    assert server.profile_folder == "p"
    assert server.allowed_origins == ["http://a", "http://b"]
    assert server.default_chat_template_kwargs == {"enable_thinking": False}


def test_no_option_has_two_rows():
    assert sum(len(row.names) for row in table.TRANSLATED + table.IGNORED + table.REFUSED) == len(table.ROWS)


def test_the_manuals_tables_are_the_codes():
    page = (ROOT / "docs/moving-over.md").read_text(encoding="utf-8")
    assert [text for text in flag_tables.tables() if f"\n\n{text}\n" not in page + "\n"] == []
