"""From messages as OpenAI's clients send them to messages as chat templates expect them."""

import json
from functools import cached_property
from typing import Any

from nano_npu.text.tokenizer import Tokenizer

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_OPTIONAL_ROLES = ("developer", "ipython")  # only some templates know these
_ROLES_WITH_CONTENT = ("system", "developer", "user")
_IMAGE_PARTS = ("image_url", "image_pil", "image")  # OpenAI's spelling, vLLM's and transformers'


class MessageConverter:
    """Converts one conversation for one template, and collects the images that it takes out."""

    def __init__(self, tokenizer: Tokenizer, chat_template: str | None, takes_images: bool) -> None:
        self.tokenizer = tokenizer
        self.chat_template = chat_template  # None for the model's
        self.takes_images = takes_images
        self.images: list[Any] = []  # as they were sent, in the order of their placeholders

    def convert(self, sent: Message) -> Message:
        """A checked copy of a message."""
        # Templates ask whether a key is present, and clients send the unused ones as null.
        message = {key: value for key, value in sent.items() if value is not None}
        role = message.get("role")
        message["role"] = self._role(role)
        if "content" not in message and role in _ROLES_WITH_CONTENT:
            raise ValueError(f"a {role} message needs content")
        message["content"] = self._content(message.get("content", ""))

        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        if calls := message.pop("tool_calls", None):
            if not is_list_of_dicts(calls):
                raise ValueError(f"tool_calls must be a list of dicts, not {calls!r:.80}")
            message["tool_calls"] = [self._tool_call(call) for call in calls]
        return message

    def _role(self, role: Any) -> str:
        if role in _ROLES:
            return role
        if role in _OPTIONAL_ROLES and self._template_names(role):
            return role
        if role == "developer":
            return "system"
        # Most templates would drop the message in silence.
        raise ValueError(f"a message's role must be one of {', '.join(_ROLES)}, not {role!r:.80}")

    def _template_names(self, role: str) -> bool:
        source = self.chat_template or self.tokenizer.chat_template or ""
        return f"'{role}'" in source or f'"{role}"' in source

    def _content(self, content: Any) -> str | list[dict[str, str]]:
        if isinstance(content, str):
            return content
        if not is_list_of_dicts(content):
            raise ValueError(f"a message's content must be a string or a list of parts, not {content!r:.80}")
        parts = [self._part(part) for part in content]
        if self.takes_images:  # only the templates of vision models know about parts
            return parts
        return "\n".join(part["text"] for part in parts if "text" in part)

    def _part(self, part: dict[str, Any]) -> dict[str, str]:
        kind = part.get("type")
        if kind in ("text", "refusal"):
            text = part.get(kind)
            if not isinstance(text, str):
                raise ValueError(f"a {kind} part needs a string under {kind!r}, not {text!r:.80}")
            return {"type": "text", "text": text}
        if kind in _IMAGE_PARTS:
            source = part.get(kind, part)  # transformers also puts "url" in the part itself
            if isinstance(source, dict):
                source = source.get("url")
            self.images.append(source)
            return {"type": "image"}
        if kind in ("video", "video_url"):
            raise ValueError("video is not supported; send its frames as images")
        raise ValueError(f"a content part's type must be text or image_url, not {kind!r:.80}")

    def _tool_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"a tool call needs a function with a name, not {call!r:.80}")
        as_text, as_dict = _read_arguments(function.get("arguments") or "{}")
        arguments = as_text if self._wants_argument_text else as_dict
        return {"type": "function", **call, "function": {**function, "arguments": arguments}}

    @cached_property
    def _wants_argument_text(self) -> bool:
        """Whether the template pastes a call's arguments in, as JSON text, or expects a dict.

        Try it with a dict: a template that pastes it shows Python's spelling, or fails.
        """
        arguments = {"x": 1}
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": arguments}}
        probe: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return repr(arguments) in self.tokenizer.render_chat(probe, chat_template=self.chat_template)
        except ValueError:
            return True


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, dict) for item in value)


def append_text(message: Message, text: str) -> None:
    """Add to the content of a converted message."""
    if isinstance(message["content"], str):
        message["content"] += text
    else:
        message["content"].append({"type": "text", "text": text})


def _read_arguments(given: Any) -> tuple[str, dict[str, Any]]:
    """A call's arguments both as JSON text and as a dict. Clients send either."""
    try:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        arguments = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of a tool call must be a JSON object, not {given!r:.80}")
    return text, arguments
