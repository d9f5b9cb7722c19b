"""Every option of vLLM, vllm-ascend and SGLang that we know, and how it is handled.

Names are written as keywords. The command line takes them with dashes too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Row(NamedTuple):
    """Options that are handled in the same way. Their names are grouped by how many values each takes."""

    meaning: str
    switches: str = ""
    values: str = ""
    lists: str = ""
    harmless: Sequence[Any] = ()  # values for which a refused option has no effect, and is accepted

    @property
    def names(self) -> list[str]:
        return f"{self.switches} {self.values} {self.lists}".split()

    def is_asked_for_by(self, value: Any) -> bool:
        if isinstance(value, bool):  # a switch; True must not compare equal to a harmless 1
            return value
        return value is not None and value not in self.harmless


SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpr": "--data-parallel-start-rank",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-pp": "--pipeline-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    **{f"-O{level}": f"--optimization-level={level}" for level in range(4)},
}

ALIASES = {  # their option: ours, with the same meaning
    "model_path": "model",
    "json_model_override_args": "hf_overrides",
    "context_length": "max_model_len",
    "max_running_requests": "max_num_seqs",
    "page_size": "block_size",
    "num_gpu_blocks_override": "num_blocks",
    "device_memory_utilization": "gpu_memory_utilization",
    "mem_fraction_static": "weights_and_cache_share",
    "cuda_graph_bs": "graph_bs_decode",
    "cuda_graph_bs_decode": "graph_bs_decode",
    "cuda_graph_bs_prefill": "graph_bs_prefill",
    "piecewise_cuda_graph_tokens": "graph_bs_prefill",
    "tp": "tp_size",
    "dp": "dp_size",
    "base_gpu_id": "first_device",
    "mamba_ssm_cache_dtype": "mamba_ssm_dtype",
    "random_seed": "seed",
    "watchdog_timeout": "step_timeout",
    "max_queued_requests": "max_waiting",
}

_STORED_FORMATS = "w8a8_int8 compressed-tensors awq awq_marlin gptq gptq_marlin moe_wna16 fp8"  # detected
VALUES: dict[str, dict[str, str | None]] = {  # our option: their value, and ours for it; None leaves it unset
    "dtype": {
        "bf16": "bfloat16",
        "torch.bfloat16": "bfloat16",
        "half": "float16",
        "fp16": "float16",
        "torch.float16": "float16",
        "float": "float32",
        "fp32": "float32",
        "torch.float32": "float32",
    },
    "quantization": {"ascend": "modelslim", **dict.fromkeys(_STORED_FORMATS.split())},
    "load_format": dict.fromkeys(["safetensors", "hf", "fastsafetensors", "runai_streamer"]),
    "max_model_len": dict.fromkeys(["auto", "-1"]),
}

RIVALS = (  # two ways to give one option. On a command line the later wins, as with any repeated flag
    ("tp_size", "tensor_parallel_size"),
    ("max_num_batched_tokens", "chunked_prefill_size"),
    ("enable_prefix_caching", "disable_radix_cache"),
    ("overlap", "disable_overlap_schedule"),
)

JSON_OPTIONS = ("speculative_config", "hf_overrides", "default_chat_template_kwargs")  # with dotted keys
TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens")  # vLLM takes 32k for 32,000 and 32K for 32,768

TRANSLATED = [  # by the rules in __init__.py
    Row("`--tp-size`; with replicas, the devices of each", values="tensor_parallel_size"),
    Row("Replicas, unless `--enable-dp-attention` makes it `--dp-size`", values="data_parallel_size"),
    Row(
        "The tensor-parallel devices are divided into attention groups",
        switches="enable_dp_attention",
        values="attn_dp_size attention_data_parallel_size",
    ),
    Row(
        "`--enable-expert-parallel`",
        switches="enable_ep_moe enable_deepep_moe",
        values="ep ep_size expert_parallel_size moe_a2a_backend",
    ),
    Row("`normal` is `--moe-dispatch all_to_all`; other values mean `auto`", values="deepep_mode"),
    Row(
        "`allgather_reducescatter` is `--moe-dispatch all_gather`; other values mean `auto`",
        values="all2all_backend",
    ),
    Row(
        "Several nodes: their number, this node's place, and the first node's address",
        switches="headless",
        values="""nnodes node_rank dist_init_addr nccl_init_addr master_addr master_port
        data_parallel_size_local data_parallel_start_rank data_parallel_address data_parallel_rpc_port""",
    ),
    Row(
        "`--max-num-batched-tokens`; with `--enable-dp-attention`, the total over the groups",
        values="chunked_prefill_size",
    ),
    Row("`--num-blocks`, in tokens", values="max_total_tokens"),
    Row("`--no-enable-prefix-caching`", switches="disable_radix_cache"),
    Row("`--no-overlap`", switches="disable_overlap_schedule"),
    Row("`--overlap`", switches="async_scheduling"),
    Row("`--graph-mode none`", switches="enforce_eager disable_cuda_graph disable_decode_cuda_graph"),
    Row("`--graph-mode full_and_piecewise`", switches="enable_piecewise_cuda_graph"),
    Row("Its `cudagraph_mode` and capture sizes; other keys have no effect", values="compilation_config"),
    Row(
        "Graph sizes in tokens, drafts included",
        values="max_cudagraph_capture_size",
        lists="cudagraph_capture_sizes cuda_graph_sizes",
    ),
    Row("The largest decode graph, in requests", values="cuda_graph_max_bs cuda_graph_max_bs_decode"),
    Row(
        "`--speculative-config`",
        values="""speculative_algorithm speculative_algo speculative_draft_model_path speculative_draft_model
        speculative_num_steps speculative_num_draft_tokens speculative_dflash_block_size
        speculative_dspark_block_size spec_method spec_model spec_tokens""",
    ),
    Row("`--max-images 0`", switches="language_model_only disable_multimodal"),
    Row("Its `image` is `--max-images`", values="limit_mm_per_prompt limit_mm_data_per_request"),
    Row("Its `torch_profiler_dir` is `--profile-folder`", values="profiler_config"),
    Row("Refused with any key but `backend`", values="structured_outputs_config"),
    Row("A key of `--hf-overrides`", values="rope_scaling rope_theta"),
    Row("Refused unless it is the model's own", values="tokenizer tokenizer_path"),
    Row("`--tool-call-format`; refused for a format that we lack", values="tool_call_parser"),
    Row("`--reasoning`; refused unless reasoning is inside `<think>` tags", values="reasoning_parser"),
]

CALL_PARSERS = {  # their name: our tool_call_format
    "hermes": "hermes",
    "qwen": "hermes",
    "qwen25": "hermes",
    "qwen3_xml": "qwen3_xml",
    "qwen3_coder": "qwen3_xml",
    "deepseek_v3": "deepseek_v3",
    "deepseekv3": "deepseek_v3",
    "deepseek_v31": "deepseek_v31",
    "deepseekv31": "deepseek_v31",
    "deepseek_v32": "deepseek_v32",
    "deepseekv32": "deepseek_v32",
    "glm": "glm45",
    "glm45": "glm45",
    "glm47": "glm45",
    "llama3": "llama3_json",
    "llama3_json": "llama3_json",
    "mistral": "mistral",
}
THINK_PARSERS = ("qwen3", "qwen3_thinking", "deepseek_r1", "deepseek_v3", "glm45", "glm47")  # of <think> tags

IGNORED = [
    Row(
        "Kernels and compilers",
        switches="""enable_torch_compile disable_cascade_attn disable_cuda_graph_padding
        disable_piecewise_cuda_graph disable_prefill_cuda_graph enable_profile_cuda_graph enable_cudagraph_gc
        disable_shared_experts_fusion enable_fused_qk_norm_rope enable_flashinfer_autotune
        enable_nan_detection
        enable_flashinfer_allreduce_fusion enable_flashinfer_cutlass_moe enable_flashinfer_trtllm_moe
        enable_triton_kernel_moe flashinfer_mla_disable_ragged triton_attention_reduce_in_fp32""",
        values="""additional_config attention_backend attention_config prefill_attention_backend
        decode_attention_backend mm_attention_backend mm_encoder_attn_backend sampling_backend
        moe_runner_backend moe_backend mamba_backend linear_attn_backend gdn_prefill_backend
        nsa_prefill_backend nsa_decode_backend torch_compile_max_bs piecewise_cuda_graph_max_tokens
        cuda_graph_max_bs_prefill cuda_graph_backend_prefill
        max_seq_len_to_capture optimization_level performance_mode model_impl
        triton_attention_num_kv_splits kernel_config""",
    ),
    Row(
        "Scheduling",
        switches="""enable_chunked_prefill enable_mixed_chunk enable_dynamic_chunking enable_prefill_delayer
        prefill_round_robin_balance disable_chunked_mm_input sleep_on_idle""",
        values="""schedule_policy schedule_conservativeness scheduler_recv_interval load_balance_method
        prefill_max_requests prefill_delayer_max_delay_passes prefill_delayer_token_usage_low_watermark
        prefill_delayer_queue_min_ratio prefill_delayer_max_delay_ms scheduler_delay_factor
        max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold num_scheduler_steps
        num_continuous_decode_steps preemption_mode stream_interval
        max_micro_batch_size num_lookahead_slots max_prefill_tokens max_prefill_token""",
    ),
    Row(
        "The cache",
        switches="disable_chunked_prefix_cache disable_hybrid_kv_cache_manager disable_hybrid_swa_memory",
        values="""swap_space prefix_caching_hash_algo radix_eviction_policy max_mamba_cache_size
        mamba_full_memory_ratio mamba_cache_mode mamba_block_size mamba_scheduler_strategy
        mamba_radix_cache_strategy mamba_track_interval
        hybrid_kvcache_ratio swa_full_tokens_ratio""",
    ),
    Row(
        "Processes and communication",
        switches="""disable_custom_all_reduce enable_dp_lm_head enable_attn_tp_input_scattered
        enable_two_batch_overlap enable_single_batch_overlap enable_dbo enable_p2p_check enable_symm_mem
        enable_nccl_nvls disable_frontend_multiprocessing enable_mscclpp enable_tokenizer_batch_encode
        disable_nccl_for_dp_synchronization ray_workers_use_nsight""",
        values="""distributed_executor_backend data_parallel_backend nccl_port
        dist_timeout moe_dense_tp_size moe_dense_tp deepep_config fuseep_mode api_server_count
        tokenizer_worker_num detokenizer_worker_num
        tbo_token_distribution_threshold dbo_decode_token_threshold dbo_prefill_token_threshold""",
        lists="numa_node",
    ),
    Row(
        "Placing experts",
        switches="enable_eplb enable_expert_distribution_metrics",
        values="""eplb_config eplb_algorithm eplb_rebalance_num_iterations eplb_rebalance_layers_per_chunk
        ep_num_redundant_experts ep_dispatch_algorithm init_expert_location expert_placement_strategy
        expert_distribution_recorder_mode expert_distribution_recorder_buffer_size
        eplb_min_rebalancing_utilization_threshold num_redundant_experts""",
    ),
    Row(
        "Drafts",
        values="""speculative_draft_model_quantization speculative_draft_attention_backend
        speculative_attention_mode speculative_moe_a2a_backend speculative_moe_runner_backend
        speculative_draft_load_format speculative_token_map speculative_dspark_sps_table_path
        speculative_dspark_confidence_sts_path""",
    ),
    Row(
        "Loading",
        switches="trust_remote_code weight_loader_disable_mmap use_tqdm_on_load skip_server_warmup",
        values="""safetensors_load_strategy model_loader_extra_config max_parallel_loading_workers
        warmups weight_version""",
    ),
    Row(
        "Images",
        switches="""enable_multimodal mm_enable_dp_encoder skip_mm_profiling
        disable_mm_preprocessor_cache disable_fast_image_processor keep_mm_feature_on_device
        enable_broadcast_mm_inputs_process enable_prefix_mm_cache""",
        values="""mm_processor_cache_gb mm_processor_cache_type
        mm_shm_cache_max_object_size_mb mm_encoder_tp_mode allowed_local_media_path""",
    ),
    Row(
        "Replies",
        switches="""enable_auto_tool_choice enable_reasoning enable_prompt_tokens_details enable_cache_report
        enable_request_id_headers disable_outlines_disk_cache""",
        values="grammar_backend guided_decoding_backend",
    ),
    Row(
        "Logs and metrics",
        switches="""enable_metrics disable_log_stats disable_log_requests enable_log_requests log_requests
        disable_uvicorn_access_log disable_fastapi_docs show_time_cost collect_tokens_histogram
        enable_request_time_stats_logging aggregate_engine_logging
        enable_metrics_for_all_schedulers enable_log_outputs enable_server_load_tracking
        enable_mfu_metrics log_error_stack""",
        values="""log_level log_level_http log_requests_level uvicorn_log_level max_log_len
        decode_log_interval crash_dump_folder gc_warning_threshold_secs
        disable_access_log_for_endpoints""",
        lists="""bucket_time_to_first_token bucket_inter_token_latency bucket_e2e_request_latency
        prompt_tokens_buckets generation_tokens_buckets""",
    ),
]

REFUSED = [  # each meaning follows "OPTION is refused: "
    Row(
        "LoRA is not supported per request; `--adapter` merges one adapter into the weights as they load",
        switches="enable_lora fully_sharded_loras",
        values="max_loras max_lora_rank max_cpu_loras max_loras_per_batch max_loaded_loras lora_backend",
        lists="lora_modules lora_paths lora_target_modules",
    ),
    Row(
        "pipeline parallelism is not supported; give all the devices to `--tp-size`",
        values="pipeline_parallel_size pp_size pp",
        harmless=[1],
    ),
    Row(
        "context parallelism is not supported",
        switches="enable_nsa_prefill_context_parallel enable_prefill_context_parallel enable_prefill_cp",
        values="""prefill_context_parallel_size decode_context_parallel_size cp_kv_cache_interleave_size
        attn_cp_size moe_dp_size dcp_size nsa_prefill_cp_mode""",
        harmless=[1],
    ),
    Row(
        "prefill-decode disaggregation is not supported; one engine does both",
        switches="enable_pdmux encoder_only language_only",
        values="""kv_transfer_config ec_transfer_config disaggregation_mode disaggregation_transfer_backend
        disaggregation_bootstrap_port disaggregation_ib_device disaggregation_decode_tp
        disaggregation_decode_dp disaggregation_decode_polling_interval num_reserved_decode_tokens
        disaggregation_prefill_pp kv_events_config""",
        harmless=["null"],
    ),
    Row(
        "a tree of drafts is not supported, only a chain; set it to 1",
        values="speculative_eagle_topk",
        harmless=[1],
    ),
    Row(
        "only the first node serves; give the others `--data-parallel-start-rank` and `--headless`",
        switches="data_parallel_hybrid_lb data_parallel_external_lb",
        values="data_parallel_rank",
    ),
    Row(
        "a draft is accepted only as the model itself would have sampled it",
        values="speculative_accept_threshold_single speculative_accept_threshold_acc",
        harmless=[1],
    ),
    Row(
        "the config, tokenizer and chat template are read in Hugging Face's format",
        values="tokenizer_mode config_format",
        harmless=["auto", "hf", "slow", "deepseek_v32"],
    ),
    Row(
        "a message's text reaches the chat template as one string",
        values="chat_template_content_format",
        harmless=["auto", "string"],
    ),
    Row("choose the state's dtype with `--mamba-ssm-dtype`", values="mamba_cache_dtype", harmless=["auto"]),
    Row("the whitespace in JSON cannot be chosen", values="constrained_json_whitespace_pattern"),
    Row(
        "limit browsers with `--allowed-origins`", values="allowed_methods allowed_headers", harmless=[["*"]]
    ),
    Row("choose the cards with ASCEND_RT_VISIBLE_DEVICES", values="gpu_id_step", harmless=[1]),
    Row(
        "a quantised cache is not supported; it has the model's dtype",
        switches="calculate_kv_scales",
        values="kv_cache_dtype quantization_param_path",
        harmless=["auto", "bfloat16", "bf16", "float16"],
    ),
    Row("size the cache with `--num-blocks`", values="kv_cache_memory_bytes kv_cache_memory"),
    Row(
        "offloading weights or cache to the host is not supported",
        switches="enable_hierarchical_cache enable_lmcache enable_sleep_mode enable_memory_saver",
        values="""cpu_offload_gb kv_offloading_size kv_offloading_backend hicache_ratio hicache_size
        hicache_write_policy hicache_io_backend hicache_mem_layout hicache_storage_backend
        hicache_storage_backend_extra_config hicache_storage_prefetch_policy offload_group_size
        offload_num_in_group offload_prefetch_step offload_mode""",
        harmless=[0],
    ),
    Row(
        "embeddings and scores are not supported, only generation",
        switches="is_embedding enable_prompt_embeds enable_return_hidden_states",
        values="task runner convert pooler_config",
        harmless=["auto", "generate", "none"],
    ),
    Row(
        "the defaults are the model's; send other values with each request",
        values="generation_config override_generation_config sampling_defaults preferred_sampling_params",
        harmless=["auto", "model"],
    ),
    Row(
        "rounding depends on the batch and on the model's dtype, and cannot be chosen",
        switches="enable_deterministic_inference enable_fp32_lm_head",
    ),
    Row("load processors with `--logits-processors`", switches="enable_custom_logit_processor"),
    Row("this server runs no tools; give the model a function", values="tool_server"),
    Row("the tokenizer is always loaded; requests may still send token ids", switches="skip_tokenizer_init"),
    Row(
        "each event of `/generate` repeats all the output so far",
        switches="incremental_streaming_output stream_output",
    ),
    Row("choose the quantisation with `--quantization`", values="torchao_config"),
    Row("a prompt that is too long is rejected, and never truncated", switches="allow_auto_truncate"),
    Row(
        "requests have no priorities",
        switches="enable_priority_scheduling",
        values="scheduling_policy",
        harmless=["fcfs"],
    ),
    Row("limit an image's size with `--max-image-tokens`", values="mm_processor_kwargs mm_process_config"),
    Row("choose the folder for downloads with HF_HUB_CACHE or MODELSCOPE_CACHE", values="download_dir"),
    Row("browsers send the API key as a header, and no cookies", switches="allow_credentials"),
    Row("there is no TLS; a proxy can add it", values="ssl_keyfile ssl_certfile ssl_ca_certs"),
    Row("options are not read from a file; give them as flags", values="config"),
]

ROWS = {name: row for row in TRANSLATED + IGNORED + REFUSED for name in row.names}
