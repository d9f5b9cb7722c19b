"""Converts messages from the form that OpenAI's clients send to the form that chat templates expect."""

import hashlib
import json
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import Any

from nano_npu.text.chat_templates import Message, TemplateTraits
from nano_npu.text.special_tokens import Masks

_ROLES = ("system", "user", "assistant", "tool")
_INSTRUCTING_ROLES = ("system", "developer")
_UNTRUSTED_ROLES = ("user", "tool", "ipython")
_ROLES_WITH_CONTENT = ("system", "developer", "user")
_IMAGE_PARTS = ("image_url", "image_pil", "image")  # OpenAI's spelling, vLLM's and transformers'
_SIZE_OPTIONS = ("min_pixels", "max_pixels", "resized_height", "resized_width")  # of one image, in Qwen's API
_OTHER_SIDE = {"user": "assistant", "assistant": "user"}
_SHORT_ID_LEN = 9


@dataclass
class MessageConverter:
    """Converts one conversation for one template, and collects its images."""

    traits: TemplateTraits
    masks: Masks
    escapes: bool  # whether special tokens from users and tools stay plain text
    takes_images: bool
    images: list[Any] = field(default_factory=list)  # as they were sent, in the order of their placeholders

    def convert(self, sent: list[Message]) -> list[Message]:
        """Return checked copies of the messages, merged or split where the template would lose content."""
        messages = self._place_instructions([self._message(message) for message in sent])
        has_parallel_calls = any(len(message.get("tool_calls", ())) > 1 for message in messages)
        if has_parallel_calls and self.traits.takes_one_call_a_turn:
            messages = _with_one_call_a_turn(messages)
        return self._alternate([turn for message in messages for turn in self._turns(message)])

    def _message(self, sent: Message) -> Message:
        # Templates test whether a key is present, but clients send unused keys as null.
        message = {key: value for key, value in sent.items() if value is not None}
        role = message.get("role")
        message["role"] = self._role(role)
        if "content" not in message and role in _ROLES_WITH_CONTENT:
            raise ValueError(f"a {role} message needs content")
        message["content"] = self._content(message.get("content", ""), message["role"])

        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        if calls := message.pop("tool_calls", None):
            if not is_list_of_dicts(calls):
                raise ValueError(f"tool_calls must be a list of dicts, not {calls!r:.80}")
            message["tool_calls"] = [self._tool_call(call) for call in calls]
        if role == "tool" and self.traits.needs_short_ids:
            message["tool_call_id"] = _short_id(message.get("tool_call_id"))
        if self.escapes and role in _UNTRUSTED_ROLES:
            self._escape(message)
        return message

    def _escape(self, message: Message) -> None:
        """Keep the special tokens in a message as plain text. Stop its text from closing its own tags."""
        end_tags = self.traits.end_tags(message["role"])
        for key, value in message.items():
            if isinstance(value, str):  # templates also print names and ids
                message[key] = self.masks.hide(value, end_tags)
        if not isinstance(message["content"], list):
            return
        parts: list[dict[str, str]] = []
        for kind, run in groupby(message["content"], key=lambda part: part["type"]):
            if kind == "text":
                texts = self.masks.hide_in_parts([part["text"] for part in run], end_tags)
                parts += [{"type": "text", "text": text} for text in texts]
            else:
                parts += run
        message["content"] = parts

    def _role(self, role: Any) -> str:
        if role in _ROLES or (role == "ipython" and self.traits.names(role)):
            return role
        if role == "developer":
            return role if self.traits.knows_developer else "system"
        # Most templates would silently drop the message.
        raise ValueError(f"a message's role must be one of {', '.join(_ROLES)}, not {role!r:.80}")

    def _place_instructions(self, messages: list[Message]) -> list[Message]:
        """Keep each system or developer message in its place, so that earlier turns stay in the prefix cache.

        If the template would reject, drop or move such a message, it becomes a user message.
        """
        shows = self.traits.shows
        leading = list(takewhile(lambda message: message["role"] in _INSTRUCTING_ROLES, messages))
        later = messages[len(leading) :]
        if not all(shows(leading[0]["role"], message["role"], "user") for message in leading[1:]):
            leading = [leading[0] | {"content": "\n\n".join(map(_text_of, leading))}]

        # Some templates write the system message only if the conversation ends with a user message.
        ending = ["user"] if messages[-1]["role"] == "user" else ["user", "assistant"]
        for message in leading:
            if not shows(message["role"], *ending):
                message["role"] = "user"
        for message in later:
            if message["role"] in _INSTRUCTING_ROLES and not shows(
                "user", "assistant", message["role"], "user"
            ):
                message.update(role="user", content=self.masks.as_aside(_text_of(message)))
        return leading + later

    def _alternate(self, messages: list[Message]) -> list[Message]:
        """Make the user and the assistant take turns, if the template demands it. Tool calls do not count.

        Two adjacent texts from one side are joined. Otherwise the other side gets a blank message.
        """
        turns: list[Message] = []
        last: Message = {"role": "assistant", "content": None}  # the last message that counted as a turn
        for message in messages:
            role = message["role"]
            if role in _OTHER_SIDE and "tool_calls" not in message:
                if role == last["role"] and not self.traits.shows("user", "user"):
                    are_texts = isinstance(last["content"], str) and isinstance(message["content"], str)
                    if are_texts and last is turns[-1]:
                        last["content"] += "\n\n" + message["content"]
                        continue
                    turns.append({"role": _OTHER_SIDE[role], "content": " "})  # some templates reject ""
                last = message
            turns.append(message)
        return turns

    def _turns(self, message: Message) -> list[Message]:
        """Return the message, split into its text and its tool calls if the template cannot render both."""
        if "tool_calls" not in message:
            return [message]
        if "tool_calls" not in self.traits.source and "<tool_call>" in self.traits.source:
            # The template asks the model for tagged tool calls, but expects past ones inside the content.
            for call in message.pop("tool_calls"):
                text = json.dumps(call["function"], ensure_ascii=False)
                message["content"] = f"{_text_of(message)}\n<tool_call>\n{text}\n</tool_call>".lstrip()
            return [message]
        empty = self.traits.call_style.empty_content
        if not message["content"]:
            return [message | {"content": empty}]
        if not self.traits.hides_calls_beside_text:
            return [message]
        calls = {"role": message["role"], "content": empty, "tool_calls": message.pop("tool_calls")}
        return [message, calls]

    def _content(self, content: Any, role: str) -> str | list[dict[str, str]]:
        if isinstance(content, str):
            return content
        if not is_list_of_dicts(content):
            raise ValueError(f"a message's content must be a string or a list of parts, not {content!r:.80}")
        parts = [self._part(part) for part in content]
        if self.takes_images:
            if self.traits.takes_parts(role):
                return parts
            if any(part["type"] == "image" for part in parts):
                raise ValueError(f"the chat template has no place for an image in a {role} message")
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
                part = part | source
                source = source.get("url")
            for option in _SIZE_OPTIONS:
                if part.get(option) is not None:
                    raise ValueError(
                        f"an image's own {option} is not supported; scale the image before sending"
                    )
            self.images.append(source)
            return {"type": "image"}
        if kind in ("video", "video_url"):
            raise ValueError("video is not supported; send its frames as images")
        raise ValueError(f"a content part's type must be text or image_url, not {kind!r:.80}")

    def _tool_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"a tool call needs a function with a name, not {call!r:.80}")
        given = function.get("arguments") or "{}"  # clients send JSON text or a dict
        try:
            as_text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            as_dict = json.loads(as_text)
        except (TypeError, ValueError, RecursionError):
            as_dict = None
        if not isinstance(as_dict, dict):
            # The client resends this tool call with every turn, so an error would end the conversation.
            as_text = str(given)
            as_dict = {"invalid_arguments": as_text}
        arguments = as_text if self.traits.call_style.arguments_as_text else as_dict
        if self.traits.needs_short_ids:
            call = call | {"id": _short_id(call.get("id"))}
        # Some templates print this dict, and models expect the name first.
        function = {"name": function["name"], **function, "arguments": arguments}
        return {"type": "function", **call, "function": function}


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, dict) for item in value)


def _short_id(call_id: Any) -> str:
    """Return nine letters or digits for a tool call's id. The same id gives the same result in every turn."""
    text = ascii(call_id).strip("'")
    if len(text) == _SHORT_ID_LEN and text.isalnum():
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:_SHORT_ID_LEN]


def _text_of(message: Message) -> str:
    """Return a message's content as one string."""
    content = message["content"]
    if isinstance(content, str):
        return content
    if any(part["type"] == "image" for part in content):
        raise ValueError(f"the chat template has no place for an image in this {message['role']} message")
    return "\n".join(part["text"] for part in content)


def _with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Rewrite parallel tool calls as one tool call per turn, each followed by its result."""
    turns: list[Message] = []
    calls: list[Message] = []  # the latest message's turns, waiting for their results
    for is_result, run in groupby(messages, key=lambda message: message["role"] in ("tool", "ipython")):
        if is_result:
            turns += _interleave(calls, list(run))
            calls = []
            continue
        for message in run:
            turns += calls
            calls = [message]
            if "tool_calls" in message:
                first, *others = message["tool_calls"]
                calls = [message | {"tool_calls": [first]}]
                calls += [{"role": message["role"], "content": "", "tool_calls": [call]} for call in others]
    return turns + calls


def _interleave(calls: list[Message], results: list[Message]) -> list[Message]:
    """Put each result after the tool call whose id it names, or else after the one at the same position."""
    if len(calls) <= 1:
        return calls + results
    place_of = {str(turn["tool_calls"][0].get("id")): place for place, turn in enumerate(calls)}
    ids_tell_apart = len(place_of) == len(calls)
    groups = [[turn] for turn in calls]
    for position, result in enumerate(results):
        place = min(position, len(calls) - 1)
        if ids_tell_apart:
            place = place_of.get(str(result.get("tool_call_id")), place)
        groups[place].append(result)
    return [turn for group in groups for turn in group]
