"""Converts messages from the form that OpenAI's clients send to the form that chat templates expect."""

import json
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from nano_npu.text.chat_templates import Message, TemplateTraits
from nano_npu.text.special_tokens import Masks

_ROLES = ("system", "user", "assistant", "tool")
_INSTRUCTING_ROLES = ("system", "developer")
_UNTRUSTED_ROLES = ("user", "tool", "ipython")
_ROLES_WITH_CONTENT = ("system", "developer", "user")
_IMAGE_PARTS = ("image_url", "image_pil", "image")  # OpenAI's spelling, vLLM's and transformers'


@dataclass
class MessageConverter:
    """Converts one conversation for one template, and collects its images."""

    traits: TemplateTraits
    takes_images: bool
    images: list[Any] = field(default_factory=list)  # as they were sent, in the order of their placeholders

    def convert(self, sent: list[Message]) -> list[Message]:
        """Return checked copies of the messages, merged or split where the template would lose content."""
        messages = [self._message(message) for message in sent]
        if not self._shows_all_instructions(messages):
            messages = _with_one_instruction(messages)
        has_parallel_calls = any(len(message.get("tool_calls", ())) > 1 for message in messages)
        if has_parallel_calls and self.traits.takes_one_call_a_turn:
            messages = _with_one_call_a_turn(messages)
        return [turn for message in messages for turn in self._turns(message)]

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
        return message

    def _role(self, role: Any) -> str:
        if role in _ROLES or (role == "ipython" and self.traits.names(role)):
            return role
        if role == "developer":
            return role if self.traits.knows_developer else "system"
        # Most templates would silently drop the message.
        raise ValueError(f"a message's role must be one of {', '.join(_ROLES)}, not {role!r:.80}")

    def _shows_all_instructions(self, messages: list[Message]) -> bool:
        roles = [message["role"] for message in messages]
        indices = [index for index, role in enumerate(roles) if role in _INSTRUCTING_ROLES]
        if not indices:
            return True
        first_role = roles[indices[0]]
        cases = set()
        for num_earlier, index in enumerate(indices):
            if index > 0:  # the first message of a conversation never needs to be moved
                follows_only_instructions = index == num_earlier
                cases.add((roles[index], follows_only_instructions))
        return all(
            self.traits.shows_instructions(first_role, role, adjacent=adjacent) for role, adjacent in cases
        )

    def _turns(self, message: Message) -> list[Message]:
        """Return the message, split into its text and its tool calls if the template cannot render both."""
        if "tool_calls" not in message:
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
        given = function.get("arguments") or "{}"  # clients send JSON text or a dict
        try:
            as_text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            as_dict = json.loads(as_text)
        except (TypeError, ValueError, RecursionError):
            as_dict = None
        if not isinstance(as_dict, dict):
            raise ValueError(f"the arguments of a tool call must be a JSON object, not {given!r:.80}")
        arguments = as_text if self.traits.call_style.arguments_as_text else as_dict
        return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, dict) for item in value)


def mask_typed_tokens(message: Message, masks: Masks) -> None:
    """Hide the special tokens in a converted message, if it comes from a user or a tool."""
    if message["role"] not in _UNTRUSTED_ROLES:
        return
    for key, value in message.items():
        if isinstance(value, str):  # templates also print names and ids
            message[key] = masks.hide(value)
    if not isinstance(message["content"], list):
        return
    parts: list[dict[str, str]] = []
    for kind, run in groupby(message["content"], key=lambda part: part["type"]):
        if kind == "text":
            texts = masks.hide_in_parts([part["text"] for part in run])
            parts += [{"type": "text", "text": text} for text in texts]
        else:
            parts += run
    message["content"] = parts


def _with_one_instruction(messages: list[Message]) -> list[Message]:
    """Merge the system and developer messages into one, at the start of the conversation."""
    instructions = [message for message in messages if message["role"] in _INSTRUCTING_ROLES]
    others = [message for message in messages if message["role"] not in _INSTRUCTING_ROLES]
    texts = []
    for message in instructions:
        content = message["content"]
        if not isinstance(content, str):
            if any(part["type"] == "image" for part in content):
                raise ValueError(
                    "this chat template takes one system message; put the images in a user message"
                )
            content = "\n".join(part["text"] for part in content)
        texts.append(content)
    return [instructions[0] | {"content": "\n\n".join(texts)}, *others]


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
