"""From a conversation to its text, and to the parser that will read the reply: tools and thinking."""

from typing import Any

from nano_npu.request import SamplingParams
from nano_npu.server.parsers import (
    BARE,
    END_THINK,
    MARKS,
    THINK,
    Parser,
    Schemas,
    bare_calls_grammar,
    detect_call_format,
)
from nano_npu.server.protocol import ChatBody, Conversation, Tool
from nano_npu.text.prompts import Chat, PromptBuilder
from nano_npu.text.schemas import to_grammar


class Conversations:
    """Knows from a model's chat template whether it thinks, and how it calls tools."""

    def __init__(self, prompt_builder: PromptBuilder) -> None:
        self.prompt_builder = prompt_builder
        tokenizer = prompt_builder.tokenizer
        template = "".join(tokenizer.templates.values())
        self.call_format = detect_call_format(template)
        self.model_thinks = THINK in template or END_THINK in template
        # The parsers must see their marks even where a tokenizer calls them special.
        tokenizer.special_ids -= {key for key, token in tokenizer.added.items() if token.content in MARKS}

    def prepare(self, body: ChatBody, params: SamplingParams) -> tuple[Chat, Parser]:
        """The text to continue, and the reply's parser. If a call is forced, `params` gets the grammar."""
        parser = self._call_parser(body, params)
        if params.structured_outputs is not None:
            return self._render_without_thought(body), parser
        chat = self.render(body)
        if self.model_thinks:
            parser.may_think = True
            parser.thinking = _opens_thought(chat) or _continues_thought(body)
        return chat, parser

    def render(self, body: Conversation, **variables: Any) -> Chat:
        add_generation_prompt = body.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not body.continue_final_message
        return self.prompt_builder.render(
            body.messages,
            [tool.model_dump(exclude_none=True) for tool in body.tools],
            add_generation_prompt,
            body.chat_template_kwargs | variables,
            continue_final_message=body.continue_final_message,
        )

    def _render_without_thought(self, body: ChatBody) -> Chat:
        """A grammar holds from the first token, so the prompt must leave the model ready to answer."""
        if self.model_thinks and body.chat_template_kwargs.get("enable_thinking"):
            raise ValueError("a forced format or tool call leaves no room to think; remove enable_thinking")
        chat = self.render(body, enable_thinking=False)
        if self.model_thinks and _opens_thought(chat):  # some templates open one whatever they are told
            return chat._replace(text=f"{chat.text}\n{END_THINK}\n\n")
        return chat

    def _call_parser(self, body: ChatBody, params: SamplingParams) -> Parser:
        """The parser that `tool_choice` asks for."""
        schemas: Schemas = {tool.function.name: tool.function.parameters or {} for tool in body.tools}
        if len(schemas) < len(body.tools):
            raise ValueError("two of the tools have the same name; rename one")
        if body.tool_choice == "none" or (body.tool_choice == "auto" and not schemas):
            return Parser()
        if params.structured_outputs is not None:
            raise ValueError(
                'a reply in a set format cannot call tools; drop it, or set tool_choice to "none"'
            )
        if body.tool_choice != "auto":
            return _force_call(body, schemas, params)
        if self.call_format is None:
            raise ValueError(
                "this model's chat template has no known format for tool calls; "
                'set tool_choice to "required", to one function or to "none"'
            )
        return Parser(call_format=self.call_format, schemas=schemas)


def _force_call(body: ChatBody, schemas: Schemas, params: SamplingParams) -> Parser:
    """Give `params` a grammar that allows nothing but calls, and return the parser for those."""
    if isinstance(body.tool_choice, Tool):
        chosen = body.tool_choice.function.name
        schemas = {name: schema for name, schema in schemas.items() if name == chosen}
    if not schemas:
        raise ValueError("tool_choice asks for a function that is not in tools; add it there")

    several = body.tool_choice == "required" and bool(body.parallel_tool_calls)
    params.structured_outputs = {"grammar": bare_calls_grammar(schemas, several)}
    try:
        to_grammar(params.structured_outputs)
    except ValueError as error:
        raise ValueError(f"the parameters in tools cannot be enforced ({error})") from None
    return Parser(call_format=BARE, schemas=schemas)


def _opens_thought(chat: Chat) -> bool:
    return chat.text.rstrip().endswith(THINK)


def _continues_thought(body: Conversation) -> bool:
    """Whether the reply continues a message that stops inside a thought."""
    if not body.continue_final_message:
        return False
    content = str(body.messages[-1].get("content"))
    _, _, after_last_thought = content.rpartition(END_THINK)
    return THINK in after_last_thought
