"""From a conversation to its text, and to the parser that will read the reply: tools and thinking."""

from typing import Any

from nano_npu.config import check_choice
from nano_npu.request import SamplingParams
from nano_npu.server.config import ServerConfig
from nano_npu.server.parsers import BARE, FORMATS, Parser, ReplyGrammar, ToolSpec, detect_call_format
from nano_npu.server.protocol import AllowedTools, ChatBody, Conversation, Tool
from nano_npu.text.marks import END_THINK, THINK, is_mark
from nano_npu.text.prompts import Chat, PromptBuilder

_THINKING_SWITCHES = {"enable_thinking", "thinking"}  # the second is the name in DeepSeek's templates


class Conversations:
    """Knows from a model's chat template whether it thinks, and how it calls tools."""

    def __init__(self, prompt_builder: PromptBuilder, config: ServerConfig) -> None:
        self.prompt_builder = prompt_builder
        self.default_variables = config.default_chat_template_kwargs or {}
        tokenizer = prompt_builder.tokenizer
        template = "".join(tokenizer.templates.values())
        self.model_thinks = config.reasoning or THINK in template or END_THINK in template
        self.call_format = detect_call_format(template)
        if config.tool_call_format is not None:
            check_choice("tool_call_format", config.tool_call_format, tuple(FORMATS))
            self.call_format = FORMATS[config.tool_call_format]
        # The parsers must see their marks, even where a tokenizer calls them special.
        tokenizer.special_ids -= {key for key, token in tokenizer.added.items() if is_mark(token.content)}

    def prepare(self, body: ChatBody, params: SamplingParams) -> tuple[Chat, Parser]:
        """The text to continue, and the reply's parser.

        `params` comes with the grammar of the answer, if any, and leaves with that of the whole reply.
        """
        tools, must_call = _callable_tools(body)
        if tools and not must_call and self.call_format is None:
            raise ValueError(
                "this model's chat template has no known format for tool calls; set tool_choice to "
                '"required", to one function or to "none", or start the server with --tool-call-format'
            )
        chat = self._render_for_reply(body)
        grammar = ReplyGrammar(
            may_think=self.model_thinks and self._may_open_thought(body, chat),
            thinking=self.model_thinks and (_opens_thought(chat) or _continues_thought(body)),
            call_format=self.call_format or BARE,
            tools=tools,
            must_call=must_call,
            several_calls=_allows_several_calls(body, must_call),
            answer=(params.structured_outputs or {}).get("grammar"),
        )
        parser = Parser(
            may_think=self.model_thinks,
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

    def _render_for_reply(self, body: ChatBody) -> Chat:
        chat = self.render(body)
        # Some templates open a thought whatever they are told.
        if self._declines_thought(body) and _opens_thought(chat):
            return chat._replace(text=f"{chat.text}\n{END_THINK}\n\n")
        return chat

    def _variables(self, body: Conversation) -> dict[str, Any]:
        """The template's: the request's own, over the server's defaults."""
        defaults = self.default_variables
        if _THINKING_SWITCHES & body.chat_template_kwargs.keys():  # either name overrides both
            defaults = {name: value for name, value in defaults.items() if name not in _THINKING_SWITCHES}
        variables = defaults | body.chat_template_kwargs
        if "enable_thinking" in variables:
            variables.setdefault("thinking", variables["enable_thinking"])
        return variables

    def _declines_thought(self, body: Conversation) -> bool:
        variables = self._variables(body)
        return variables.get("enable_thinking", variables.get("thinking")) is False

    def _may_open_thought(self, body: Conversation, chat: Chat) -> bool:
        has_thought = chat.text.rstrip().endswith(END_THINK)
        return not (has_thought or self._declines_thought(body) or body.continue_final_message)


def _callable_tools(body: ChatBody) -> tuple[list[ToolSpec], bool]:
    """The tools that `tool_choice` leaves, and whether one of them must be called."""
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


def _allows_several_calls(body: ChatBody, must_call: bool) -> bool:
    """A model that is made to call makes one call, unless more are asked for."""
    if isinstance(body.tool_choice, Tool):
        return False
    if body.parallel_tool_calls is None:
        return not must_call
    return body.parallel_tool_calls


def _opens_thought(chat: Chat) -> bool:
    return chat.text.rstrip().endswith(THINK)


def _continues_thought(body: Conversation) -> bool:
    """Whether the reply continues a message that stops inside a thought."""
    if not body.continue_final_message:
        return False
    content = str(body.messages[-1].get("content"))
    _, _, after_last_thought = content.rpartition(END_THINK)
    return THINK in after_last_thought
