"""Turns a request's body into a `Job`: checked prompts and parameters. This runs on worker threads.

`JobMaker` has the steps that all routes share. `Conversations` adds those of a chat: the template, tool calls
and reasoning.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from nano_npu.config import check_choice, check_number
from nano_npu.request import Prompt, PromptTooLong, SamplingParams, check_length, check_request
from nano_npu.server.config import ServerConfig
from nano_npu.server.parsers import BARE, FORMATS, Parser, detect_call_format
from nano_npu.server.parsers.reply_grammar import ReplyGrammar, ToolSpec
from nano_npu.server.protocol import (
    AllowedTools,
    ChatBody,
    Conversation,
    GenerationBody,
    SamplingFields,
    Tool,
)
from nano_npu.text.grammars import END_THINK, THINK, is_tag, translate
from nano_npu.text.prompts import Chat, PromptBuilder, template_variables

# Tokenising needs over 100 bytes of memory per byte of text, so texts are limited to the larger of:
_MAX_TEXT_BYTES = 2**20
_MAX_TEXT_BYTES_PER_POSITION = 16  # for each token of max_model_len
_ORDINARY_TOKEN_LEN = 4  # characters; a text shorter than this times max_model_len needs no early count
_PIECE_LEN = 2**15  # characters counted at once
_TOKENS_PER_CUT = 64  # an upper bound on the extra tokens caused by splitting a text into two pieces

_THINKING_SWITCHES = {"enable_thinking", "thinking"}  # DeepSeek's templates use the second name


class Job(NamedTuple):
    """What one HTTP request asks of the engine, on any route."""

    body: Any
    prompts: list[Prompt]
    params: SamplingParams
    parser: Parser | None = None  # parses a chat's reply; each choice uses its own copy
    echoes: Sequence[str] = ()  # the text of each prompt, if the reply repeats it
    parts: Sequence[Any] = ()  # in place of `prompts`: a `Job` for each prompt, with its own `params`


class JobMaker:
    """The steps that all routes share. Each raises ValueError or ApiError for an invalid request."""

    def __init__(self, prompt_builder: PromptBuilder, config: ServerConfig) -> None:
        self.prompt_builder = prompt_builder
        self.config = config
        self.model_config = prompt_builder.model_config
        self.tokenizer = prompt_builder.tokenizer
        self.conversations = Conversations(prompt_builder, config)

    @property
    def max_model_len(self) -> int:
        return self.prompt_builder.max_model_len

    @property
    def max_text_bytes(self) -> int:
        return max(_MAX_TEXT_BYTES, _MAX_TEXT_BYTES_PER_POSITION * self.max_model_len)

    def sampling_params(
        self, body: GenerationBody, *, num_prompts: int, max_tokens: int | None, logprobs: int | None
    ) -> SamplingParams:
        """Build the `SamplingParams`.

        The keyword arguments are the fields that each route names differently.
        """
        if body.stream_options and not body.stream:
            raise ValueError("stream_options needs stream set to true")
        num_choices = num_prompts * body.n
        max_choices = min(self.config.max_choices, self.config.max_queue)
        if num_choices > max_choices:
            raise ValueError(f"prompts times n is {num_choices}, above the limit of {max_choices}; split it")
        if (max_logprobs := self.config.max_logprobs) >= 0:
            check_number("the number of top logprobs", logprobs or 0, 0, max_logprobs, whole=True)
            check_number("prompt_logprobs", body.prompt_logprobs or 0, 0, max_logprobs, whole=True)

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

    def make(self, body: Any, inputs: Sequence[Any], params: SamplingParams, **options: Any) -> Job:
        """Make and check the job. Each input is a rendered chat, a text or a list of token ids."""
        self.prompt_builder.check(params)
        limits = (self.model_config.vocab_size, self.max_model_len)
        check_request([], params, *limits)
        prompts = []
        for index, given in enumerate(inputs):
            with naming_prompt(index, len(inputs)):
                prompt = self.prompt(given, **options)
                check_length(len(prompt.token_ids), self.max_model_len, params.max_tokens or 1)
                check_request([prompt], SamplingParams(), *limits)
            prompts.append(prompt)
        return Job(body, prompts, params)

    def prompt(self, given: Any, images: Sequence[Any] = (), add_special_tokens: bool = True) -> Prompt:
        """Make one prompt. An input that cannot fit is rejected before any expensive work."""
        if isinstance(given, Chat):
            self.check_text_fits(given.text)
            return self.prompt_builder.from_rendered(given)
        if isinstance(given, str):
            self.check_text_fits(given)
            return self.prompt_builder.from_text(given, images, add_special_tokens)
        if isinstance(given, list) and len(given) > self.max_model_len:
            raise PromptTooLong(f"{len(given)} tokens", self.max_model_len)
        return self.prompt_builder.from_ids(given, images)

    def check_text_fits(self, text: str) -> None:
        """Reject a text that cannot fit, before tokenising it takes seconds and gigabytes."""
        self.check_text_size(text)
        if len(text) <= max(_ORDINARY_TOKEN_LEN * self.max_model_len, _PIECE_LEN):
            return
        least_tokens = 0
        for start in range(0, len(text), _PIECE_LEN):
            piece = text[start : start + _PIECE_LEN]
            least_tokens += len(self.tokenizer.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
            if least_tokens > self.max_model_len:
                raise PromptTooLong(
                    f"{len(text)} characters, which make over {least_tokens} tokens", self.max_model_len
                )

    def check_text_size(self, text: str) -> None:
        """Check the size limit of any text that is tokenised, even one that the model will not read."""
        limit = self.max_text_bytes
        if len(text) > limit or len(text.encode(errors="replace")) > limit:
            raise PromptTooLong(
                f"{len(text)} characters, which is more than the {limit} bytes allowed", self.max_model_len
            )


@contextmanager
def naming_prompt(index: int, num_prompts: int) -> Iterator[None]:
    """Add the prompt's index to a ValueError, if there are several prompts."""
    try:
        yield
    except ValueError as error:
        if num_prompts == 1:
            raise
        raise ValueError(f"prompt {index}: {error}") from error


def _structured_outputs(body: GenerationBody) -> dict[str, Any] | None:
    """Return the engine's option, from OpenAI's `response_format` or vLLM's `structured_outputs`.

    The result is always a `grammar`, so that the engine's process does not have to translate a schema.
    """
    format_type = body.response_format.type
    schema = body.response_format.json_schema
    if (format_type == "json_schema") != (schema is not None):
        raise ValueError('response_format needs a json_schema if its type is "json_schema", and only then')
    # A client's own grammar could be ambiguous, and that would stall every stream.
    if body.structured_outputs and body.structured_outputs.get("grammar") is not None:
        raise ValueError("the server takes no grammar in structured_outputs; use json, regex or choice")

    if format_type == "text":
        if body.structured_outputs is None:
            return None
        if isinstance(body, Conversation) and body.structured_outputs.get("after_thought"):
            raise ValueError("a chat already allows reasoning before the answer; remove after_thought")
        return {"grammar": translate(body.structured_outputs)}
    if body.structured_outputs is not None:
        raise ValueError("give response_format or structured_outputs, not both")
    if schema is None:
        return {"grammar": translate({"json_object": True})}
    return {"grammar": translate({"json": schema.definition}, strict=bool(schema.strict))}


class Conversations:
    """Renders chats and makes their parsers.

    The chat template shows the tool call format and any reasoning.
    """

    def __init__(self, prompt_builder: PromptBuilder, config: ServerConfig) -> None:
        self.prompt_builder = prompt_builder
        self.default_variables = template_variables(config.default_chat_template_kwargs)
        tokenizer = prompt_builder.tokenizer
        template = "".join(tokenizer.templates.values())
        self.model_reasons = config.reasoning or THINK in template or END_THINK in template
        self.call_format = detect_call_format(template)
        if config.tool_call_format is not None:
            check_choice("tool_call_format", config.tool_call_format, tuple(FORMATS))
            self.call_format = FORMATS[config.tool_call_format]
        # The parsers must see their tags, even if the tokenizer lists them as special tokens.
        tokenizer.special_ids -= {key for key, token in tokenizer.added.items() if is_tag(token.content)}

    def prepare(self, body: ChatBody, params: SamplingParams) -> tuple[Chat, Parser]:
        """Return the rendered chat, and the parser for its reply.

        `params` may hold a grammar for the answer. If the reply needs a grammar, this method sets one that
        also covers reasoning and tool calls.
        """
        tools, must_call = _callable_tools(body)
        if tools and not must_call and self.call_format is None:
            raise ValueError(
                "this model's chat template has no known format for tool calls; set tool_choice to "
                '"required", to one function or to "none", or start the server with --tool-call-format'
            )
        chat = self.render(body)
        variables = self._variables(body)
        thinking_is_off = variables.get("enable_thinking", variables.get("thinking")) is False
        if thinking_is_off and chat.text.rstrip().endswith(THINK):  # some templates always open <think>
            chat = chat._replace(text=f"{chat.text}\n{END_THINK}\n\n")

        # Find out whether the prompt ends inside reasoning, or whether the reply may begin with reasoning.
        prompt = chat.text.rstrip()
        thinking = prompt.endswith(THINK)
        may_think = not (thinking_is_off or prompt.endswith(END_THINK) or body.continue_final_message)
        if body.continue_final_message:
            _, _, after_reasoning = str(body.messages[-1].get("content")).rpartition(END_THINK)
            thinking |= THINK in after_reasoning

        # A forced tool call is a single one, unless the request asks for parallel tool calls.
        several_calls = not must_call if body.parallel_tool_calls is None else body.parallel_tool_calls
        grammar = ReplyGrammar(
            may_think=self.model_reasons and may_think,
            thinking=self.model_reasons and thinking,
            call_format=self.call_format or BARE,
            tools=tools,
            must_call=must_call,
            several_calls=several_calls and not isinstance(body.tool_choice, Tool),
            answer=(params.structured_outputs or {}).get("grammar"),
        )
        parser = Parser(
            may_think=self.model_reasons,
            thinking=grammar.thinking,
            call_format=grammar.call_format if tools else None,
            schemas={tool.name: tool.parameters for tool in tools},
            may_be_bare=must_call,
            text_is_answer=grammar.answer is not None,
        )
        is_narrowed = 0 < len(tools) < len(body.tools)
        if must_call or is_narrowed or grammar.answer or any(tool.strict for tool in tools):
            params.structured_outputs = {"grammar": grammar.lark()}
            parser.is_enforced = True
        return chat, parser

    def render(self, body: Conversation) -> Chat:
        add_generation_prompt = body.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not body.continue_final_message
        return self.prompt_builder.render(
            body.messages,
            [tool.model_dump(exclude_none=True) for tool in body.tools],
            add_generation_prompt,
            self._variables(body),
            continue_final_message=body.continue_final_message,
        )

    def _variables(self, body: Conversation) -> dict[str, Any]:
        """Return the template's variables. The request's values override the server's defaults."""
        defaults = self.default_variables
        if _THINKING_SWITCHES & body.chat_template_kwargs.keys():  # either name overrides both
            defaults = {name: value for name, value in defaults.items() if name not in _THINKING_SWITCHES}
        variables = defaults | body.chat_template_kwargs
        if "enable_thinking" in variables:
            variables.setdefault("thinking", variables["enable_thinking"])
        return variables


def _callable_tools(body: ChatBody) -> tuple[list[ToolSpec], bool]:
    """Return the tools that `tool_choice` allows, and whether one of them must be called."""
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise ValueError("two of the tools have the same name; rename one")
    match body.tool_choice:
        case "none":
            return [], False
        case Tool(function=function):
            names = [function.name]
            must_call = True
        case AllowedTools(allowed_tools=subset):
            names = [tool.function.name for tool in subset.tools]
            must_call = subset.mode == "required"
        case mode:
            names = list(functions)
            must_call = mode == "required"
    if (must_call and not names) or not functions.keys() >= set(names):
        raise ValueError("tool_choice asks for a function that is not in tools; add it there")

    chosen = [functions[name] for name in dict.fromkeys(names)]
    return [ToolSpec(one.name, one.parameters or {}, bool(one.strict)) for one in chosen], must_call
