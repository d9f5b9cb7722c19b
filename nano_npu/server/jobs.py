"""From a request's body to checked prompts and parameters. This runs on worker threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nano_npu.config import check_number
from nano_npu.request import Prompt, SamplingParams, check_request
from nano_npu.server.config import ServerConfig
from nano_npu.server.conversations import Conversations
from nano_npu.server.errors import ApiError
from nano_npu.server.protocol import Conversation, GenerationBody, SamplingFields
from nano_npu.text.grammars import translate
from nano_npu.text.prompts import PromptBuilder

# Tokenising takes over a hundred bytes of memory for each byte of text.
_MAX_TEXT_BYTES = 2**20  # or, if that is more,
_MAX_TEXT_BYTES_PER_POSITION = 16  # this many for each token of max_model_len
_ORDINARY_TOKEN_LEN = 4  # characters; a text within this many for each position is tokenised without a count
_PIECE_LEN = 2**15  # characters counted at once
_TOKENS_PER_CUT = 64  # more than a cut between two pieces can add


@dataclass(frozen=True)
class Job:
    """What one HTTP request asks of the engine. A route's subclass adds what its reply needs."""

    prompts: list[Prompt]
    params: SamplingParams


class JobMaker:
    """The steps that routes share. Each raises ValueError or ApiError for what the engine must not see."""

    def __init__(self, prompt_builder: PromptBuilder, max_model_len: int, config: ServerConfig) -> None:
        prompt_builder.max_model_len = max_model_len
        self.prompt_builder = prompt_builder
        self.max_model_len = max_model_len
        self.max_text_bytes = max(_MAX_TEXT_BYTES, _MAX_TEXT_BYTES_PER_POSITION * max_model_len)
        self.config = config
        self.model_config = prompt_builder.model_config
        self.tokenizer = prompt_builder.tokenizer
        self.conversations = Conversations(prompt_builder, config)

    def sampling_params(
        self, body: GenerationBody, *, num_prompts: int, max_tokens: int | None, logprobs: int | None
    ) -> SamplingParams:
        """The keywords are what each route spells in its own way."""
        if body.stream_options and not body.stream:
            raise ValueError("stream_options needs stream set to true")
        num_choices = num_prompts * body.n
        max_choices = min(self.config.max_choices, self.config.max_queue)
        if num_choices > max_choices:
            raise ValueError(f"prompts times n is {num_choices}, above the limit of {max_choices}; split it")
        check_number("the number of top logprobs", logprobs or 0, 0, self.config.max_logprobs, whole=True)
        check_number("prompt_logprobs", body.prompt_logprobs or 0, 0, self.config.max_logprobs, whole=True)

        if body.max_completion_tokens is not None:
            max_tokens = body.max_completion_tokens
        values = {name: getattr(body, name) for name in SamplingFields.model_fields}
        given = {name: value for name, value in values.items() if value is not None}
        if len(body.logit_bias) > self.model_config.vocab_size:
            raise ValueError(f"logit_bias has more entries than the {self.model_config.vocab_size} tokens")
        logit_bias = {int(token): bias for token, bias in body.logit_bias.items()}
        return SamplingParams(
            **self.model_config.sampling_defaults | given,
            max_tokens=max_tokens,
            logprobs=logprobs,
            logit_bias=logit_bias or None,
            structured_outputs=_structured_outputs(body),
        )

    def prompt(self, text_or_ids: Any, images: Sequence[Any] = (), add_special_tokens: bool = True) -> Prompt:
        """From a text or a list of token ids. One that cannot fit is refused before any work on it."""
        if isinstance(text_or_ids, str):
            self.check_text_fits(text_or_ids)
            return self.prompt_builder.from_text(text_or_ids, images, add_special_tokens)
        if isinstance(text_or_ids, list) and len(text_or_ids) > self.max_model_len:
            raise self._too_long(f"it has {len(text_or_ids)} tokens")
        return self.prompt_builder.from_ids(text_or_ids, images)

    def check_text_fits(self, text: str) -> None:
        """Refuse a text that cannot fit, before seconds and gigabytes go into tokenising it."""
        self.check_text_size(text)
        if len(text) <= max(_ORDINARY_TOKEN_LEN * self.max_model_len, _PIECE_LEN):
            return
        least_tokens = 0
        for start in range(0, len(text), _PIECE_LEN):
            piece = text[start : start + _PIECE_LEN]
            least_tokens += len(self.tokenizer.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
            if least_tokens > self.max_model_len:
                raise self._too_long(f"it has {len(text)} characters, in over {least_tokens} tokens")

    def check_text_size(self, text: str) -> None:
        """The limit on any text that is tokenised, whether or not the model is to read it."""
        limit = self.max_text_bytes
        if len(text) > limit or len(text.encode(errors="replace")) > limit:
            raise self._too_long(f"it has {len(text)} characters, in over the {limit} bytes allowed")

    def check_length(self, prompt: Prompt, params: SamplingParams) -> None:
        prompt_len = len(prompt.token_ids)
        output_len = params.max_tokens or 1
        if prompt_len + output_len > self.max_model_len:
            raise self._too_long(f"it has {prompt_len} tokens and the output needs {output_len}")

    def check(self, prompts: list[Prompt], params: SamplingParams) -> None:
        self.prompt_builder.check(params)
        for prompt in prompts:
            self.check_length(prompt, params)
        check_request(prompts, params, self.model_config.vocab_size, self.max_model_len)

    def _too_long(self, size: str) -> ApiError:
        limit = f"the maximum context length is {self.max_model_len} tokens"
        remedy = "shorten it, lower max_tokens or raise --max-model-len"
        message = f"the prompt is too long: {size}, but {limit}; {remedy}"
        return ApiError(400, message, code="context_length_exceeded")


def _structured_outputs(body: GenerationBody) -> dict[str, Any] | None:
    """The engine's option, from OpenAI's `response_format` or vLLM's `structured_outputs`.

    It is always a `grammar`, so that the engine's process is spared reading a schema.
    """
    format_type = body.response_format.type
    schema = body.response_format.json_schema
    if (format_type == "json_schema") != (schema is not None):
        raise ValueError('response_format needs a json_schema if its type is "json_schema", and only then')
    # An ambiguous grammar would stall every stream.
    if body.structured_outputs and body.structured_outputs.get("grammar") is not None:
        raise ValueError("the server takes no grammar in structured_outputs; use json, regex or choice")

    if format_type == "text":
        if body.structured_outputs is None:
            return None
        if isinstance(body, Conversation) and body.structured_outputs.get("after_thought"):
            raise ValueError("a chat leaves room for a thought by itself; remove after_thought")
        return {"grammar": translate(body.structured_outputs)}
    if body.structured_outputs is not None:
        raise ValueError("give response_format or structured_outputs, not both")
    if schema is None:
        return {"grammar": translate({"json_object": True})}
    return {"grammar": translate({"json": schema.definition}, strict=bool(schema.strict))}
