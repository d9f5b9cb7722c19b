"""From a request's body to checked prompts and parameters. This runs on worker threads."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nano_npu.config import check_number
from nano_npu.request import Prompt, SamplingParams, as_token_ids, check_request
from nano_npu.server.config import ServerConfig
from nano_npu.server.parsers import BARE, END_THINK, MARKS, THINK, Parser, Schemas, call_format
from nano_npu.server.protocol import (
    ApiError,
    ChatBody,
    CompletionBody,
    Conversation,
    DetokenizeBody,
    Generate,
    Sampling,
    TokenizeBody,
    Tool,
)
from nano_npu.text.prompts import Chat, PromptBuilder
from nano_npu.text.schemas import COMPACT, to_grammar


@dataclass
class Job:
    body: Generate
    prompts: list[Prompt]
    params: SamplingParams
    parser: Parser | None = None  # a chat's; each choice takes a copy
    echoes: list[str] = field(default_factory=list)  # the text of each prompt, if the reply repeats it
    echo_only: bool = False  # max_tokens is 0, so the one token that the engine must draw is dropped


class JobMaker:
    """Its methods raise ValueError or ApiError for whatever the engine should never see."""

    def __init__(self, prompt_builder: PromptBuilder, max_model_len: int, config: ServerConfig) -> None:
        self.prompt_builder = prompt_builder
        self.config = config
        self.max_model_len = prompt_builder.max_model_len = max_model_len
        self.model = prompt_builder.model_config
        self.tokenizer = tokenizer = prompt_builder.tokenizer
        template = "".join(tokenizer.templates.values())
        self.call_format = call_format(template)
        self.reasons = THINK in template or END_THINK in template
        # The parsers must see their marks even where a tokenizer calls them special.
        tokenizer.special_ids -= {key for key, token in tokenizer.added.items() if token.content in MARKS}

    def completion(self, body: CompletionBody) -> Job:
        several = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        given: Sequence[Any] = body.prompt if several else [body.prompt]
        echo_only = body.echo and body.max_tokens == 0 and body.max_completion_tokens is None
        params = self._params(body, len(given), 1 if echo_only else body.max_tokens, body.logprobs)
        if body.echo and body.logprobs is not None:
            params.prompt_logprobs = max(body.logprobs, body.prompt_logprobs or 0)
        prompts = [
            self.prompt_builder.from_text(self._sized(one), add_special_tokens=body.add_special_tokens)
            if isinstance(one, str)
            else self.prompt_builder.from_ids(one)
            for one in given
        ]
        self._check(prompts, params)
        echoes = [one if isinstance(one, str) else self.tokenizer.decode(one) for one in given if body.echo]
        return Job(body, prompts, params, echoes=echoes, echo_only=echo_only)

    def chat(self, body: ChatBody) -> Job:
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs set to true")
        params = self._params(body, 1, body.max_tokens, (body.top_logprobs or 0) if body.logprobs else None)
        parser = self._call_parser(body, params)
        if params.structured_outputs is None:
            chat = self._render(body)
            begun = str(body.messages[-1].get("content")) if body.continue_final_message else ""
            parser.may_think = self.reasons
            parser.thinking = self.reasons and (_opens_thought(chat) or THINK in begun.split(END_THINK)[-1])
        else:
            chat = self._render_without_thought(body)
        self._sized(chat.text)
        prompts = [self.prompt_builder.from_rendered(chat)]
        self._check(prompts, params)
        return Job(body, prompts, params, parser)

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        if (body.prompt is None) == (not body.messages):
            raise ValueError("give either prompt or messages")
        if body.prompt is None:
            ids = self.prompt_builder.from_rendered(self._render(body)).token_ids
        else:
            ids = self.tokenizer.encode(body.prompt, body.add_special_tokens)
        backend = self.tokenizer.require("/tokenize")
        names = [backend.id_to_token(token) for token in ids] if body.return_token_strs else None
        return {"count": len(ids), "max_model_len": self.max_model_len, "tokens": ids, "token_strs": names}

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        ids = as_token_ids("tokens", body.tokens)
        for token in (min(ids, default=0), max(ids, default=0)):
            check_number("each id in tokens", token, 0, self.model.vocab_size - 1, whole=True)
        return {"prompt": self.tokenizer.require("/detokenize").decode(ids, skip_special_tokens=False)}

    def _params(
        self, body: Generate, num_prompts: int, max_tokens: int | None, logprobs: int | None
    ) -> SamplingParams:
        if body.stream_options and not body.stream:
            raise ValueError("stream_options needs stream set to true")
        if num_prompts * body.n > (most := min(self.config.max_choices, self.config.max_queue)):
            raise ValueError(
                f"prompts times n is {num_prompts * body.n}, above the limit of {most}; split it"
            )
        for name, count in {
            "the number of top logprobs": logprobs,
            "prompt_logprobs": body.prompt_logprobs,
        }.items():
            check_number(name, count or 0, 0, self.config.max_logprobs, whole=True)
        given = {name: value for name in Sampling.model_fields if (value := getattr(body, name)) is not None}
        return SamplingParams(
            **self.model.sampling_defaults | given,
            max_tokens=max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=logprobs,
            logit_bias={int(token): bias for token, bias in body.logit_bias.items()} or None,
            structured_outputs=_structured_outputs(body),
        )

    def _call_parser(self, body: ChatBody, params: SamplingParams) -> Parser:
        """The parser that `tool_choice` asks for. If it forces a call, `params` gets the grammar."""
        schemas: Schemas = {tool.function.name: tool.function.parameters or {} for tool in body.tools}
        choice = body.tool_choice
        if len(schemas) < len(body.tools):
            raise ValueError("two of the tools have the same name; rename one")
        if choice == "none" or (choice == "auto" and not schemas):
            return Parser()
        if params.structured_outputs is not None:
            raise ValueError(
                'a reply in a set format cannot call tools; drop it, or set tool_choice to "none"'
            )
        if choice == "auto":
            if self.call_format is None:
                raise ValueError(
                    "this model's chat template has no known format for tool calls; "
                    'set tool_choice to "required", to one function or to "none"'
                )
            return Parser(form=self.call_format, schemas=schemas)
        if isinstance(choice, Tool):
            schemas = {name: schema for name, schema in schemas.items() if name == choice.function.name}
        if not schemas:
            raise ValueError("tool_choice asks for a function that is not in tools; add it there")
        several = choice == "required" and bool(body.parallel_tool_calls)
        params.structured_outputs = {"grammar": _calls_grammar(schemas, several)}
        try:
            to_grammar(params.structured_outputs)
        except ValueError as error:
            raise ValueError(f"the parameters in tools cannot be enforced ({error})") from None
        return Parser(form=BARE, schemas=schemas)

    def _render(self, body: Conversation, **variables: Any) -> Chat:
        continues = body.continue_final_message
        return self.prompt_builder.render(
            body.messages,
            [tool.model_dump(exclude_none=True) for tool in body.tools],
            not continues if body.add_generation_prompt is None else body.add_generation_prompt,
            body.chat_template_kwargs | variables,
            continue_final_message=continues,
        )

    def _render_without_thought(self, body: ChatBody) -> Chat:
        """A grammar holds from the first token, so the prompt must leave the model ready to answer."""
        if self.reasons and body.chat_template_kwargs.get("enable_thinking"):
            raise ValueError("a forced format or tool call leaves no room to think; remove enable_thinking")
        chat = self._render(body, enable_thinking=False)
        closed = self.reasons and _opens_thought(chat)
        return chat._replace(text=f"{chat.text}\n{END_THINK}\n\n") if closed else chat

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.require("text").get_vocab()))

    def _sized(self, text: str) -> str:
        """Refuse a text that cannot fit, before seconds and gigabytes go into tokenising it."""
        # The first test only spares ordinary prompts the scan of the vocabulary.
        if len(text) > 16 * self.max_model_len and len(text) > self._longest_token * self.max_model_len:
            raise self._too_long(f"it has {len(text)} characters")
        return text

    def _check(self, prompts: list[Prompt], params: SamplingParams) -> None:
        self.prompt_builder.check(params)
        for prompt in prompts:
            if (length := len(prompt.token_ids)) + (room := params.max_tokens or 1) > self.max_model_len:
                raise self._too_long(f"it has {length} tokens and the output needs {room}")
            check_request(prompt, params, self.model.vocab_size, self.max_model_len)

    def _too_long(self, size: str) -> ApiError:
        limit = f"the maximum context length is {self.max_model_len} tokens"
        remedy = "shorten it, lower max_tokens or raise --max-model-len"
        message = f"the prompt is too long: {size}, but {limit}; {remedy}"
        return ApiError(400, message, code="context_length_exceeded")


def _opens_thought(chat: Chat) -> bool:
    return chat.text.rstrip().endswith(THINK)


def _structured_outputs(body: Generate) -> dict[str, Any] | None:
    kind, schema = body.response_format.type, body.response_format.json_schema
    if (kind == "json_schema") != (schema is not None):
        raise ValueError('response_format needs a json_schema if its type is "json_schema", and only then')
    # An ambiguous grammar would stall every stream.
    if (body.structured_outputs or {}).get("grammar") is not None:
        raise ValueError("the server takes no grammar in structured_outputs; use json, regex or choice")
    if kind == "text":
        return body.structured_outputs
    if body.structured_outputs is not None:
        raise ValueError("give response_format or structured_outputs, not both")
    return {"json": schema.definition} if schema else {"json_object": True}


def _calls_grammar(schemas: Schemas, several: bool) -> str:
    """Lark for one call, or a list of them, as bare JSON. Each schema is its own root, so `$ref` works."""
    calls = []
    for name, schema in schemas.items():
        closed = {"additionalProperties": False} if "properties" in schema or not schema else {}
        arguments = {"type": "object"} | closed | schema | {"x-guidance": COMPACT}
        head = f'{{"name":{json.dumps(name, ensure_ascii=False)},"arguments":'
        calls.append(f'{json.dumps(head, ensure_ascii=False)} %json {json.dumps(arguments)} "}}"')
    start = '"[" call ("," call)* "]"' if several else "call"
    return f"start: {start}\ncall: " + "\n    | ".join(calls)
