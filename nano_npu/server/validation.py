"""Checks a body's fields.

Types are strict, and an unknown field is rejected if it could change the result.
"""

import difflib
import logging
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from nano_npu.server.transport import ApiError

logger = logging.getLogger(__name__)

T = TypeVar("T")
# A list whose validation stops at the first wrong item. Each error would cost pydantic 900 bytes.
Items = Annotated[list[T], Field(fail_fast=True)]

_MAX_UNKNOWN_FIELDS = 64  # in one object
_MAX_NAME_LEN = 80  # characters of a field name that are compared and shown
_MISSPELLING_SIMILARITY = 0.8  # by difflib's ratio
_MAX_LOGGED_NAMES = 256  # so that no client can fill the log
_logged_names: set[str] = set()

_USE_REASONING_EFFORT = "use reasoning_effort, or reasoning.effort in /v1/responses"
_USE_MAX_TOKENS = "use max_tokens"
_NO_BUDGET = "reasoning has no limit of its own; limit the total output"
_NO_TRUNCATION = "shorten the input yourself"
_TEXT_ONLY = "the models write only text"

VERBOSITY = "ask for a length in the prompt"
NOTHING_IS_STORED = "this server stores nothing, so send the whole conversation in input"

_GRAMMAR_FIELDS = [
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structural_tag",
    "json_schema",
    "regex",
    "ebnf",
    "grammar",
]
_FIELDS_WITHOUT_EQUIVALENT = [
    "beam_width",
    "bidir_prefix_len",
    "include_reasoning",
    "length_penalty",
    "lora_id",
    "media_io_kwargs",
    "mirostat",
    "mm_payload",
    "moderation",
    "no_repeat_ngram_size",
    "num_beams",
    "positional_embed_overrides",
    "prompt_embeds",
    "return_hidden_states",
    "separate_reasoning",
    "suffix",
    "task",
    "top_a",
    "typical_p",
    "use_beam_search",
    "watermark",
    "watermarking",
]

# Fields of other servers and of our other routes, each with a remedy. A route must not ignore these. A field
# is rejected only if the route's body class does not declare it, and its value is not the neutral one.
UNSUPPORTED_FIELDS = {
    **dict.fromkeys(_GRAMMAR_FIELDS, "use structured_outputs"),
    **dict.fromkeys(_FIELDS_WITHOUT_EQUIVALENT, "remove it"),
    # OpenAI's
    "audio": _TEXT_ONLY,
    "modalities": _TEXT_ONLY,
    "verbosity": VERBOSITY,
    "functions": "use tools",
    "function_call": "use tool_choice",
    "web_search_options": "this server runs no tools; give the model a function",
    "previous_response_id": NOTHING_IS_STORED,
    "conversation": NOTHING_IS_STORED,
    "background": "this server stores nothing, so wait for the reply",
    "truncation": _NO_TRUNCATION,
    "context_management": _NO_TRUNCATION,
    # Of our other routes
    "prompt": "it belongs to /v1/completions",
    "echo": "it belongs to /v1/completions",
    "add_special_tokens": "the chat template writes them",
    "messages": "it belongs to /v1/chat/completions",
    "tools": "it belongs to /v1/chat/completions",
    "input": "it belongs to /v1/responses",
    "instructions": "use a system message",
    "text": "use response_format",
    "reasoning": _USE_REASONING_EFFORT,
    "max_output_tokens": _USE_MAX_TOKENS,
    # vLLM's and SGLang's
    "allowed_token_ids": "use logit_bias",
    "bad_words": "use logit_bias",
    "stop_regex": "use stop",
    "no_stop_trim": "use include_stop_str_in_output",
    "truncate_prompt_tokens": _NO_TRUNCATION,
    "chat_template": "a template is a program, so only the server's is run",
    "documents": "put it in chat_template_kwargs",
    "mm_processor_kwargs": "see --max-image-tokens",
    "logits_processors": "see --logits-processors",
    "custom_logit_processor": "see --logits-processors",
    "lora_path": "start the server with --adapter",
    "input_ids": "send token ids as the prompt of /v1/completions",
    "logprob_token_ids": "ask for the top logprobs",
    "max_thinking_tokens": _NO_BUDGET,
    "repetition_detection": "use stop",
    "custom_params": "use extra_args",
    "session_params": "send the whole prompt; the prefix cache avoids recomputing it",
    **dict.fromkeys(["images_config", "max_dynamic_patch", "min_dynamic_patch"], "see --max-image-tokens"),
    "thinking_token_budget": _NO_BUDGET,
    "return_tokens_as_token_ids": "use return_token_ids",
    # Of other servers
    "system": "use a system message",
    "thinking": _USE_REASONING_EFFORT,
    "think": _USE_REASONING_EFFORT,
    "thinking_budget": _NO_BUDGET,
    "reasoning_format": "reasoning is always returned separately from the content",
    "stop_sequences": "use stop",
    "n_predict": _USE_MAX_TOKENS,
    "do_sample": "set temperature to 0",
    "repeat_penalty": "use repetition_penalty",
}


# For each field, the value that has no effect and is therefore accepted. null is always accepted.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["background", "echo", "add_special_tokens", "use_beam_search", "no_stop_trim"], False),
    **dict.fromkeys(["return_tokens_as_token_ids", "return_hidden_states", "return_token_ids"], False),
    **dict.fromkeys(["logprobs", "continue_final_message", "watermark", "watermarking"], False),
    **dict.fromkeys(["include_reasoning", "separate_reasoning", "do_sample", "add_generation_prompt"], True),
    **dict.fromkeys(["no_repeat_ngram_size", "top_a", "mirostat", "top_logprobs"], 0),
    **dict.fromkeys(["length_penalty", "num_beams", "beam_width", "repeat_penalty", "typical_p"], 1),
    **dict.fromkeys(["suffix", "instructions", "system"], ""),
    **{name: [] for name in ("functions", "context_management", "tools", "bad_words", "documents")},
    **{name: {} for name in ("mm_processor_kwargs", "logit_bias", "reasoning", "thinking", "think")},
    "logits_processors": [],
    "stop_sequences": [],
    "modalities": ["text"],
    "function_call": "none",
    "truncation": "disabled",
    "reasoning_format": "auto",
    "verbosity": "medium",
}


class RefusedField(ValueError):
    """Raised with a field's name and a remedy. `explain` adds the field's path in the body."""


class Strict(BaseModel):
    """A model that converts no types. It ignores an unknown field, unless that is `unsupported` or a typo."""

    model_config = ConfigDict(strict=True, extra="ignore")

    # Fields that cannot be ignored without changing the result, each with a remedy.
    unsupported: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # Clients send null for what they leave unset. For the length of the output, it means no limit.
        lengths = ("max_tokens", "max_new_tokens")
        fields = {name: value for name, value in given.items() if value is not None or name in lengths}
        known: set[str] = set()
        for name, field in cls.model_fields.items():
            known.update(getattr(field.validation_alias, "choices", [field.alias or name]))
        unknown = [name for name in fields if name not in known and fields[name] is not None]
        if len(unknown) > _MAX_UNKNOWN_FIELDS:
            raise ValueError(
                f"it has {len(unknown)} unknown fields, above the limit of {_MAX_UNKNOWN_FIELDS}"
            )
        for name in unknown:
            cls._ignore_or_refuse(name[:_MAX_NAME_LEN], fields[name], known)
        return fields

    @classmethod
    def _ignore_or_refuse(cls, name: str, value: Any, known: set[str]) -> None:
        if name in cls.unsupported:
            if value != _NEUTRAL.get(name):
                raise RefusedField(name, cls.unsupported[name])
        elif close := difflib.get_close_matches(name.lower(), known, n=1, cutoff=_MISSPELLING_SIMILARITY):
            raise RefusedField(name, f"did you mean {close[0]}?")
        elif name not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
            _logged_names.add(name)
            logger.warning("ignoring the unknown field %r, in this request and in later ones", name)


def explain(failure: ValidationError) -> ApiError:
    """Return an error that describes the first wrong field in one sentence."""
    error = _most_relevant(failure.errors(include_url=False))
    parts = [str(part)[:_MAX_NAME_LEN] for part in error["loc"]]
    # For a union, pydantic puts the name of the branch's type into the path. Remove it.
    parts = [part for part in parts if not (part == "str" or part[:1].isupper() or "[" in part)]
    cause = error.get("ctx", {}).get("error")  # the error that one of our own validators raised
    if isinstance(cause, RefusedField):
        name, remedy = cause.args
        parts.append(name)
        return ApiError(400, f"the parameter {'.'.join(parts)} is not supported; {remedy}", param=parts[0])

    path = ".".join(parts) or "the body"
    if isinstance(cause, ValueError):
        message = f"{path}: {cause}"
    elif error["type"] == "missing":
        message = f"{path} is required"
    elif error["type"] == "model_type":  # pydantic would name our class
        message = f"{path} must be a JSON object, not {error['input']!r:.80}"
    elif error["type"] == "too_long":
        message = f"{path} has more items than the limit of {error['ctx']['max_length']}"
    else:
        message = f"{path}: {error['msg']}, not {error['input']!r:.80}"
    return ApiError(400, message, param=parts[0] if parts else None)


def _most_relevant(errors: list[ErrorDetails]) -> ErrorDetails:
    """Choose among the errors of a union's branches. The client meant the branch that matched furthest."""
    branches = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
    of_another_type = {error["loc"][:2] for error in branches if error["loc"][2:] == ("type",)}
    meant = [error for error in branches if error["loc"][:2] not in of_another_type]
    return max(meant or branches, key=lambda error: (len(error["loc"]), error["type"] == "too_long"))
