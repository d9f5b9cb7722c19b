"""The parser of a reply that arrives in pieces. Its result never depends on how the reply was cut up."""

from collections.abc import Callable
from dataclasses import dataclass, field

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall
from nano_npu.server.parsers.json_calls import BARE, DeepSeekV3, DeepSeekV31, Hermes
from nano_npu.server.parsers.source import Reader, Source
from nano_npu.server.parsers.tagged_calls import DeepSeekV32, Glm, QwenXml
from nano_npu.text.grammars import END_THINK, THINK


@dataclass
class Delta:
    """What a piece of text has added to the reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


@dataclass
class Parser:
    """Follows one reply. A call is given whole once it is complete; one that cannot be read stays content."""

    may_think: bool = False  # whether the reply may open with <think>
    thinking: bool = False  # whether the prompt ends inside <think>
    call_format: CallFormat | None = None
    schemas: Schemas = field(default_factory=dict)
    may_be_bare: bool = False  # whether bare calls may stand in for the format's own
    is_enforced: bool = False  # whether a grammar holds the reply
    text_is_answer: bool = False  # whether text has a set format, and so holds no call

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
        opens_thought = self.may_think and (yield from source.accept(THINK))
        if opens_thought or self.thinking:
            yield from _drop_with_space(source)
            yield from self._read_thought()
        if self.call_format is BARE or self.may_be_bare:
            yield from self._read_bare_calls()

        call_format = self.call_format
        if call_format and (yield from self._may_hold_marked_calls(call_format)):
            yield from self._read_text_and_calls(source, call_format, self._add_content, self._add_calls)
        else:
            yield from source.pour(self._add_content)

    def _may_hold_marked_calls(self, call_format: CallFormat) -> Reader[bool]:
        if call_format is BARE:
            return False
        if self.text_is_answer:
            return bool((yield from self._source.peek(*call_format.openings)))
        return True

    def _read_thought(self) -> Reader[None]:
        """A call inside a thought is only a thought, unless the reply ends with it. So it is held back."""
        source = self._source
        openings = []
        if self.call_format and self.call_format is not BARE and not self.is_enforced:
            openings = self.call_format.openings
        mark = yield from source.pour(self._add_reasoning, END_THINK, *openings)
        if mark in openings:
            _, mark = yield from source.until(END_THINK)
            if mark:
                self._add_reasoning(source.take().rstrip())
            else:
                self._end_unclosed_thought(source.take())
        if mark:
            yield from source.expect(END_THINK)
            yield from _drop_with_space(source)

    def _end_unclosed_thought(self, text: str) -> None:
        """Only the calls that no more text follows were meant."""
        assert self.call_format
        rest = Source()
        rest.text = text
        rest.has_ended = True
        calls: list[ToolCall] = []
        thought_len = 0

        def add_text(more: str) -> None:
            nonlocal thought_len
            calls.clear()
            thought_len = len(text) - len(rest.text)

        next(self._read_text_and_calls(rest, self.call_format, add_text, calls.extend), None)
        self._add_reasoning(text[:thought_len] if calls else text)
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
        while mark := (yield from source.pour(add_text, *call_format.openings)):
            if mark in call_format.wrappers:
                yield from source.expect(mark)
            else:
                try:
                    add_calls((yield from call_format.read(source, self.schemas)))
                except ValueError:
                    continue  # what was read of it is poured out as text
            yield from _drop_with_space(source)

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_content(self, text: str) -> None:
        self._delta.content += text

    def _add_calls(self, calls: list[ToolCall]) -> None:
        self._delta.calls += calls


def _drop_with_space(source: Source) -> Reader[None]:
    """Forget what has been read, and the whitespace that follows it."""
    source.take()
    yield from source.skip_space()
    source.take()


# The table of call formats. A new one is a class in this folder, and an entry here.


# The first that fits a template is taken: Qwen's XML and GLM's hold Hermes's sign too.
FORMATS: dict[str, CallFormat] = {
    "qwen3_xml": QwenXml(),
    "glm45": Glm(),
    "hermes": Hermes(),
    "deepseek_v32": DeepSeekV32(),
    "deepseek_v3": DeepSeekV3(),
    "deepseek_v31": DeepSeekV31(),
    "llama3_json": BARE,
}


def detect_call_format(template: str) -> CallFormat | None:
    for call_format in FORMATS.values():
        if all(sign in template for sign in call_format.signs):
            return call_format
    return None
