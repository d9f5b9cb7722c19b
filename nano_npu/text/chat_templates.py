"""Chat templates: loading them, rendering them in a sandbox, and probing which messages they support."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2.ext
import jinja2.sandbox

from nano_npu.model_config import read_json_if_present, read_text

# To continue a final message, this is appended to it, and the rendered text is cut where it appears.
_END_MARKER = "THE_FINAL_MESSAGE_ENDS_HERE"

Message = dict[str, Any]

_BUILT_IN_TEMPLATES = Path(__file__).parents[1] / "models"  # each file is named after a model_type

_PROBES = ("first_probe_mark", "second_probe_mark")
_END_TAG = re.compile(r"[<\[][/|][\w|-]+[>\]]")
_USER: Message = {"role": "user", "content": "?"}
_ARGUMENTS = {"x": 1}
_ARGUMENTS_AS_TEXT = '{"x": 1}'


def load_templates(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """Return the chat templates by name. They have three possible locations, and the newest one wins.

    If the model is published without a template, return this package's template for its family, if any.
    """
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: read_text(path) for name, path in paths.items()}

    config = tokenizer_config | read_json_if_present(folder / "chat_template.json")
    saved = config.get("chat_template")
    if not saved:
        family = read_json_if_present(folder / "config.json").get("model_type")
        path = _BUILT_IN_TEMPLATES / f"{family}.jinja"
        return {"default": read_text(path)} if path in _BUILT_IN_TEMPLATES.iterdir() else {}
    if isinstance(saved, str):
        return {"default": saved}
    if isinstance(saved, dict):
        return saved
    return {entry["name"]: entry["template"] for entry in saved}


def render_continued(source: str, variables: dict[str, Any]) -> str:
    """Render only up to the end of the final message's content, so that the model continues it."""
    if variables["add_generation_prompt"]:
        raise ValueError("continue_final_message needs add_generation_prompt=False")
    *earlier, final = variables["messages"]
    content = final.get("content") or ""
    marker = f"{_END_MARKER} "  # the space shows whether the template trims
    if isinstance(content, str):
        content += marker
    else:
        content = [*content, {"type": "text", "text": marker}]
    text = render_template(source, variables | {"messages": [*earlier, final | {"content": content}]})

    before, found, after = text.rpartition(_END_MARKER)
    if not found:
        raise ValueError("the chat template leaves out the final message, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()


def render_template(source: str, variables: dict[str, Any]) -> str:
    """Render a template. Any failure becomes a ValueError."""
    template = compile_template(source)
    try:
        return template.render(variables)
    except Exception as error:  # a template is a program, and can fail in any way
        raise ValueError(f"the chat template cannot render these messages: {error}") from error


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    """Compile a template with the settings and helpers that transformers provides."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template is broken at line {error.lineno}: {error}") from error


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replace Jinja's `tojson`, which sorts keys and escapes HTML. No model was trained on that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class CallStyle(NamedTuple):
    """How a template expects an assistant's earlier tool calls. The defaults are the most common."""

    empty_content: str | None = ""  # the content of a message that has only tool calls
    arguments_as_text: bool = False


class TemplateTraits:
    """What a template supports, found by rendering short test conversations with `render`.

    Each probe runs only when a conversation needs its result.
    """

    def __init__(self, source: str, render: Callable[..., str]) -> None:
        self.source = source
        self._render = render
        self.shows = cache(self._shows)
        self.takes_parts = cache(self._takes_parts)
        self.end_tags = cache(self._end_tags)

    def names(self, role: str) -> bool:
        return f"'{role}'" in self.source or f'"{role}"' in self.source

    @cached_property
    def knows_developer(self) -> bool:
        """Whether the template supports the developer role.

        It must both name the role and render its content. Some templates print any role, even one that the
        model never saw. Others name this role and print nothing.
        """
        return self.names("developer") and self.shows("developer", "user")

    def _shows(self, *roles: str) -> bool:
        """Whether messages with these roles all reach the prompt, and in this order."""
        messages = [{"role": role, "content": f"{_PROBES[0]}_{index}"} for index, role in enumerate(roles)]
        text = self._try(messages)
        places = [text.find(message["content"]) for message in messages]
        return -1 not in places and places == sorted(places)

    def _takes_parts(self, role: str) -> bool:
        """Whether this role's content may be a list. A list printed as Python would escape the newline."""
        text = "\n".join(_PROBES)
        return text in self._try_message(role, [{"type": "text", "text": text}])

    def _end_tags(self, role: str) -> list[str]:
        """Return the tags that end this role's content, such as </tool_response>, [/INST] or <|end|>."""
        text = self._try_message(role, _PROBES[1], add_generation_prompt=False)
        _, found, after = text.rpartition(_PROBES[1])
        return _END_TAG.findall(after) if found else []

    @cached_property
    def needs_short_ids(self) -> bool:
        """Whether the template rejects a tool call whose id does not have nine characters."""
        calling = _calling(_PROBES[:1], self.call_style)
        calling["tool_calls"][0]["id"] += "_longer"
        return not self._try([_USER, calling])

    @cached_property
    def call_style(self) -> CallStyle:
        for empty_content in ("", None):
            for arguments_as_text in (False, True):
                style = CallStyle(empty_content, arguments_as_text)
                text = self._try([_USER, _calling(_PROBES[:1], style)])
                shows_call = _PROBES[0] in text or _ARGUMENTS_AS_TEXT in text
                if shows_call and repr(_ARGUMENTS) not in text:  # a dict printed as is has Python's syntax
                    return style
        return CallStyle()

    @cached_property
    def hides_calls_beside_text(self) -> bool:
        with_text = _calling(_PROBES[:1], self.call_style) | {"content": "!"}
        return self._shows_calls and _PROBES[0] not in self._try([_USER, with_text])

    @cached_property
    def takes_one_call_a_turn(self) -> bool:
        text = self._try([_USER, _calling(_PROBES, self.call_style)])
        return self._shows_calls and not all(name in text for name in _PROBES)

    @cached_property
    def _shows_calls(self) -> bool:
        return _PROBES[0] in self._try([_USER, _calling(_PROBES[:1], self.call_style)])

    def _try_message(self, role: str, content: Any, **options: bool) -> str:
        """Like `_try`, for one message in the shortest conversation that can contain it."""
        message = {"role": role, "content": content}
        if role in ("system", "developer"):
            messages = [message, _USER]
        elif role == "user":
            messages = [message]
        elif role == "assistant":
            messages = [_USER, message]
        else:
            result = message | {"name": _PROBES[0], "tool_call_id": "0" * 9}
            messages = [_USER, _calling(_PROBES[:1], self.call_style), result]
        return self._try(messages, **options)

    def _try(self, messages: list[Message], **options: bool) -> str:
        """Return the rendered text, or "" if the template rejects these messages."""
        try:
            return self._render(messages, **options)
        except ValueError:
            return ""


def _calling(names: tuple[str, ...], style: CallStyle) -> Message:
    arguments = _ARGUMENTS_AS_TEXT if style.arguments_as_text else _ARGUMENTS
    calls = [
        # Some templates require an id of nine characters.
        {"id": f"{index:09}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, name in enumerate(names)
    ]
    return {"role": "assistant", "content": style.empty_content, "tool_calls": calls}
