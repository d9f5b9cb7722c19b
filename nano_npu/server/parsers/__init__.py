"""Parses a streamed reply into reasoning, content and tool calls, and lists the tool call formats.

The result never depends on how the reply was split into pieces.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall
from nano_npu.server.parsers.json_calls import BARE, DeepSeekV3, DeepSeekV31, Hermes, Mistral
from nano_npu.server.parsers.source import Reader, Source
from nano_npu.server.parsers.tagged_calls import DeepSeekV32, Glm, QwenXml
from nano_npu.text.grammars import END_THINK, THINK

# The tool call formats. To add one, write a `CallFormat` in this folder and list it here. Detection takes the
# first match, so Qwen's XML and GLM come before Hermes, whose `signs` their templates also contain.
FORMATS: dict[str, CallFormat] = {
    "qwen3_xml": QwenXml(),
    "glm45": Glm(),
    "hermes": Hermes(),
    "deepseek_v32": DeepSeekV32(),
    "deepseek_v3": DeepSeekV3(),
    "deepseek_v31": DeepSeekV31(),
    "mistral": Mistral(),
    "llama3_json": BARE,
}


@dataclass
class Delta:
    """What a piece of text has added to the reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


@dataclass
class Parser:
    """Parses one reply.

    A tool call is returned once it is complete. A malformed one is returned as content.
    """

    may_think: bool = False  # whether the reply may open with <think>
    thinking: bool = False  # whether the prompt ends inside <think>
    call_format: CallFormat | None = None
    schemas: Schemas = field(default_factory=dict)
    may_be_bare: bool = False  # whether plain JSON tool calls, without tags, are also accepted
    is_enforced: bool = False  # whether a grammar constrains the reply
    text_is_answer: bool = False  # whether text is structured output, and so contains no tool call

    def __post_init__(self) -> None:
        self._source = Source()
        self._delta = Delta()
        self._reader = self._read_reply()

    def feed(self, text: str, final: bool = False) -> Delta:
        self._source.text += text
        self._source.has_ended = final
        self._delta = Delta()
        next(self._reader, None)
        return self._delta

    def _read_reply(self) -> Reader[None]:
        source = self._source
        opens_reasoning = self.may_think and (yield from source.accept(THINK))
        if opens_reasoning or self.thinking:
            yield from _drop_with_space(source)
            yield from self._read_reasoning()
        if self.call_format is BARE or self.may_be_bare:
            yield from self._read_bare_calls()

        call_format = self.call_format
        if call_format and (yield from self._may_hold_tagged_calls(call_format)):
            yield from self._read_text_and_calls(source, call_format, self._add_content, self._add_calls)
        else:
            yield from source.stream_until(self._add_content)

    def _may_hold_tagged_calls(self, call_format: CallFormat) -> Reader[bool]:
        if call_format is BARE:
            return False
        if self.text_is_answer:
            return bool((yield from self._source.peek(*call_format.openings)))
        return True

    def _read_reasoning(self) -> Reader[None]:
        """Read reasoning. A tool call in it counts only if the reply ends there, so its text is buffered."""
        source = self._source
        openings = []
        if self.call_format and self.call_format is not BARE and not self.is_enforced:
            openings = self.call_format.openings
        tag = yield from source.stream_until(self._add_reasoning, END_THINK, *openings)
        if tag in openings:
            _, tag = yield from source.until(END_THINK)
            if tag:
                self._add_reasoning(source.take().rstrip())
            else:
                self._end_unclosed_reasoning(source.take())
        if tag:
            yield from source.expect(END_THINK)
            yield from _drop_with_space(source)

    def _end_unclosed_reasoning(self, text: str) -> None:
        """Split reasoning that never closed. Only tool calls with no text after them are real tool calls."""
        assert self.call_format
        rest = Source(text, has_ended=True)
        calls: list[ToolCall] = []
        reasoning_len = 0

        def add_text(more: str) -> None:
            nonlocal reasoning_len
            calls.clear()
            reasoning_len = len(text) - len(rest.text)

        next(self._read_text_and_calls(rest, self.call_format, add_text, calls.extend), None)
        self._add_reasoning(text[:reasoning_len] if calls else text)
        self._add_calls(calls)

    def _read_bare_calls(self) -> Reader[None]:
        source = self._source
        while True:
            try:
                self._add_calls((yield from BARE.read(source, self.schemas)))
            except ValueError:
                source.position = 0
                return
            yield from _drop_with_space(source)

    def _read_text_and_calls(
        self,
        source: Source,
        call_format: CallFormat,
        add_text: Callable[[str], None],
        add_calls: Callable[[list[ToolCall]], None],
    ) -> Reader[None]:
        while tag := (yield from source.stream_until(add_text, *call_format.openings)):
            if tag in call_format.wrappers:
                yield from source.expect(tag)
            else:
                try:
                    add_calls((yield from call_format.read(source, self.schemas)))
                except ValueError:
                    continue  # the part that was read is then returned as text
            yield from _drop_with_space(source)

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_content(self, text: str) -> None:
        self._delta.content += text

    def _add_calls(self, calls: list[ToolCall]) -> None:
        self._delta.calls += calls


def _drop_with_space(source: Source) -> Reader[None]:
    """Discard what has been read, and the whitespace that follows it."""
    source.take()
    yield from source.skip_space()
    source.take()


def detect_call_format(template: str) -> CallFormat | None:
    for call_format in FORMATS.values():
        if all(sign in template for sign in call_format.signs):
            return call_format
    return None
