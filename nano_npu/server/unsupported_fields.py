"""Fields of other servers, and of our other routes, that a route must not ignore.

Each is refused only where the body does not have it, and only with a value that asks for something.
"""

from nano_npu.server.validation import Unsupported

_USE_STRUCTURED_OUTPUTS = Unsupported("use structured_outputs")
_USE_REASONING_EFFORT = Unsupported("use reasoning_effort, or reasoning.effort in /v1/responses", neutral={})
_USE_MAX_TOKENS = Unsupported("use max_tokens")
_NO_BUDGET = Unsupported("a thought has no limit of its own; limit the whole output")
_NO_TRUNCATION = "shorten the input yourself"
_TEXT_ONLY = "the models write only text"

VERBOSITY = Unsupported("ask for a length in the prompt", neutral="medium")
NOTHING_IS_STORED = "this server stores nothing, so send the whole conversation in input"

_OPENAI = {
    "audio": Unsupported(_TEXT_ONLY),
    "modalities": Unsupported(_TEXT_ONLY, neutral=["text"]),
    "verbosity": VERBOSITY,
    "functions": Unsupported("use tools", neutral=[]),
    "function_call": Unsupported("use tool_choice", neutral="none"),
    "web_search_options": Unsupported("this server runs no tools; give the model a function"),
    "moderation": Unsupported(),
    "previous_response_id": Unsupported(NOTHING_IS_STORED),
    "conversation": Unsupported(NOTHING_IS_STORED),
    "background": Unsupported("this server stores nothing, so wait for the reply", neutral=False),
    "truncation": Unsupported(_NO_TRUNCATION, neutral="disabled"),
    "context_management": Unsupported(_NO_TRUNCATION, neutral=[]),
}

_OTHER_ROUTES = {
    "prompt": Unsupported("it belongs to /v1/completions"),
    "echo": Unsupported("it belongs to /v1/completions", neutral=False),
    "suffix": Unsupported(neutral=""),
    "add_special_tokens": Unsupported("the chat template writes them", neutral=False),
    "messages": Unsupported("it belongs to /v1/chat/completions"),
    "tools": Unsupported("it belongs to /v1/chat/completions", neutral=[]),
    "input": Unsupported("it belongs to /v1/responses"),
    "instructions": Unsupported("use a system message", neutral=""),
    "text": Unsupported("use response_format"),
    "reasoning": _USE_REASONING_EFFORT,
    "max_output_tokens": _USE_MAX_TOKENS,
}

_VLLM_AND_SGLANG = {
    "guided_json": _USE_STRUCTURED_OUTPUTS,
    "guided_regex": _USE_STRUCTURED_OUTPUTS,
    "guided_choice": _USE_STRUCTURED_OUTPUTS,
    "guided_grammar": _USE_STRUCTURED_OUTPUTS,
    "structural_tag": _USE_STRUCTURED_OUTPUTS,
    "json_schema": _USE_STRUCTURED_OUTPUTS,
    "regex": _USE_STRUCTURED_OUTPUTS,
    "ebnf": _USE_STRUCTURED_OUTPUTS,
    "use_beam_search": Unsupported(neutral=False),
    "length_penalty": Unsupported(neutral=1),
    "allowed_token_ids": Unsupported("use logit_bias"),
    "bad_words": Unsupported("use logit_bias", neutral=[]),
    "stop_regex": Unsupported("use stop"),
    "no_stop_trim": Unsupported("use include_stop_str_in_output", neutral=False),
    "truncate_prompt_tokens": Unsupported(_NO_TRUNCATION),
    "prompt_embeds": Unsupported(),
    "chat_template": Unsupported("a template is a program, so only the server's is run"),
    "documents": Unsupported("put it in chat_template_kwargs", neutral=[]),
    "mm_processor_kwargs": Unsupported("see --max-image-tokens", neutral={}),
    "logits_processors": Unsupported("see --logits-processors", neutral=[]),
    "custom_logit_processor": Unsupported("see --logits-processors"),
    "lora_path": Unsupported("merge the adapter into the model"),
    "cache_salt": Unsupported("all clients share the cache; see --no-enable-prefix-caching"),
    "include_reasoning": Unsupported(neutral=True),
    "separate_reasoning": Unsupported(neutral=True),
    "thinking_token_budget": _NO_BUDGET,
    "return_tokens_as_token_ids": Unsupported("use return_token_ids", neutral=False),
    "return_hidden_states": Unsupported(neutral=False),
}

_OTHER_SERVERS = {
    "system": Unsupported("use a system message", neutral=""),
    "thinking": _USE_REASONING_EFFORT,
    "think": _USE_REASONING_EFFORT,
    "thinking_budget": _NO_BUDGET,
    "reasoning_format": Unsupported("a thought always comes apart from the content", neutral="auto"),
    "stop_sequences": Unsupported("use stop", neutral=[]),
    "n_predict": _USE_MAX_TOKENS,
    "grammar": _USE_STRUCTURED_OUTPUTS,
    "do_sample": Unsupported("set temperature to 0", neutral=True),
    "num_beams": Unsupported(neutral=1),
    "repeat_penalty": Unsupported("use repetition_penalty", neutral=1),
    "no_repeat_ngram_size": Unsupported(neutral=0),
    "typical_p": Unsupported(neutral=1),
    "top_a": Unsupported(neutral=0),
    "mirostat": Unsupported(neutral=0),
}

UNSUPPORTED_FIELDS = _OPENAI | _OTHER_ROUTES | _VLLM_AND_SGLANG | _OTHER_SERVERS
