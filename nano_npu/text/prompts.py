"""From what users send (text, token ids, conversations and pictures) to the engine's `Prompt`."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from nano_npu.model_config import ModelConfig
from nano_npu.request import Prompt, SamplingParams, as_token_ids
from nano_npu.text.schemas import to_grammar
from nano_npu.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nano_npu.text.images import ImageProcessor

_ROLES = ("system", "user", "assistant", "tool")
_IMAGE_PARTS = ("image_url", "image_pil", "image")  # OpenAI's spelling, vLLM's and transformers'
_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt", "chat_template"}
_CUT = "<the final message ends here>"


class Chat(NamedTuple):
    """A rendered conversation, and the images for its placeholders as they were sent."""

    text: str
    images: list[Any]


class PromptBuilder:
    """Makes one model's prompts, and raises ValueError for whatever it cannot make one of."""

    def __init__(
        self,
        model_config: ModelConfig,
        max_image_tokens: int,
        allowed_image_hosts: Sequence[str] = (),
        allow_paths: bool = False,
    ) -> None:
        self.model_config = model_config
        self.max_image_tokens = max_image_tokens
        self.allowed_image_hosts = allowed_image_hosts
        self.allow_paths = allow_paths
        self.takes_images = bool(model_config.get("vision_config"))
        # Once the engine knows it, set this: no memory is then spent on images that cannot fit.
        self.max_model_len: int | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model_config.folder)

    @cached_property
    def image_processor(self) -> "ImageProcessor":
        from nano_npu.text.images import ImageProcessor

        return ImageProcessor(self.model_config, self.max_image_tokens)

    def check(self, params: SamplingParams) -> None:
        """Refuse the parameters that concern text, if they cannot be honoured."""
        if params.stop:
            self.tokenizer.require("stop")
        if params.structured_outputs is not None:
            self.tokenizer.require("structured_outputs")
            if not self.model_config.eos_token_ids:
                raise ValueError(
                    "structured output needs a token to end with; set eos_token_id in config.json"
                )
            to_grammar(params.structured_outputs)

    def from_ids(self, ids: Any, images: Sequence[Any] = ()) -> Prompt:
        """`ids` holds one placeholder token for each image."""
        ids = as_token_ids("the prompt", ids)
        if not self.takes_images:
            self._check_text_only(images)
            return Prompt(ids)
        if (num_placeholders := ids.count(self.model_config.image_token_id)) != len(images):
            raise ValueError(
                f"the prompt has {num_placeholders} image placeholders (token "
                f"{self.model_config.image_token_id}) but {len(images)} images; give one image for each, "
                "and in a chat put them in user messages"
            )
        if not images:
            return Prompt(ids)

        from nano_npu.text.images import load_image

        pictures = (load_image(source, self.allowed_image_hosts, self.allow_paths) for source in images)
        return self.image_processor.expand(ids, pictures, self.max_model_len or self.model_config.context_len)

    def from_text(self, text: str, images: Sequence[Any] = (), add_special_tokens: bool = True) -> Prompt:
        return self.from_ids(self.tokenizer.encode(text, add_special_tokens), images)

    def from_rendered(self, chat: Chat) -> Prompt:
        return self.from_text(chat.text, chat.images, add_special_tokens=False)  # the template wrote them

    def render(
        self,
        messages: Any,
        tools: Any = None,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Any = None,
        *,
        chat_template: str | None = None,
        continue_final_message: bool = False,
    ) -> Chat:
        """Apply the chat template to messages in OpenAI's format."""
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(variables, dict) or not all(isinstance(name, str) for name in variables):
            raise ValueError(f"chat_template_kwargs must be a dict of variables, not {variables!r:.80}")
        if reserved := _RESERVED_VARIABLES & variables.keys():
            raise ValueError(f"chat_template_kwargs cannot set {min(reserved)}; remove it")
        if not messages or not _is_list_of_dicts(messages):
            raise ValueError(
                f"messages must be a list of one or more dicts with a role and content, not {messages!r:.80}"
            )
        if tools is not None and not _is_list_of_dicts(tools):
            raise ValueError(f"tools must be a list of dicts, not {tools!r:.80}")
        if not isinstance(chat_template, str | None):
            raise ValueError(f"chat_template must be a template's text, not {chat_template!r:.80}")
        if continue_final_message and add_generation_prompt:
            raise ValueError("continue_final_message needs add_generation_prompt=False")

        images: list[Any] = []
        messages = [self._message(message, images, chat_template) for message in messages]
        self._check_text_only(images)
        if continue_final_message:
            _append_text(messages[-1], _CUT)
        text = self.tokenizer.render_chat(
            messages, tools or None, add_generation_prompt, chat_template, **variables
        )
        if continue_final_message:
            text, found, _ = text.rpartition(_CUT)
            if not found:
                raise ValueError("the chat template leaves out the final message, so it cannot be continued")
        return Chat(text, images)

    def _check_text_only(self, images: Sequence[Any]) -> None:
        if images and not self.takes_images:
            raise ValueError("this model takes only text; remove the images, or use a vision model")

    def _message(self, message: dict[str, Any], images: list[Any], template: str | None) -> dict[str, Any]:
        """A copy of `message` as templates expect it. Its images are moved to `images`."""
        # Templates ask whether a key is present, and clients send the unused ones as null.
        message = {key: value for key, value in message.items() if value is not None}
        role, source = message.get("role"), template or self.tokenizer.chat_template or ""
        is_known = role in ("developer", "ipython") and (f"'{role}'" in source or f'"{role}"' in source)
        if role == "developer" and not is_known:
            message["role"] = "system"
        elif role not in _ROLES and not is_known:  # most templates would drop the message in silence
            raise ValueError(f"a message's role must be one of {', '.join(_ROLES)}, not {role!r:.80}")
        if "content" not in message and role in ("system", "developer", "user"):
            raise ValueError(f"a {role} message needs content")

        content = message.setdefault("content", "")
        if _is_list_of_dicts(content):
            parts = [_content_part(part, images) for part in content]
            # Only the templates of vision models know about parts.
            texts = [part["text"] for part in parts if "text" in part]
            message["content"] = parts if self.takes_images else "\n".join(texts)
        elif not isinstance(content, str):
            raise ValueError(f"a message's content must be a string or a list of parts, not {content!r:.80}")

        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        if calls := message.pop("tool_calls", None):
            if not _is_list_of_dicts(calls):
                raise ValueError(f"tool_calls must be a list of dicts, not {calls!r:.80}")
            as_text = self._wants_argument_text(template)
            message["tool_calls"] = [_tool_call(call, as_text) for call in calls]
        return message

    def _wants_argument_text(self, template: str | None) -> bool:
        """Whether the template pastes a call's arguments in, as JSON text, or expects a dict. Try it."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
        probe: list[dict[str, Any]] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return "{'x': 1}" in self.tokenizer.render_chat(probe, chat_template=template)
        except ValueError:
            return True


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, dict) for item in value)


def _append_text(message: dict[str, Any], text: str) -> None:
    message["content"] += text if isinstance(message["content"], str) else [{"type": "text", "text": text}]


def _content_part(part: dict[str, Any], images: list[Any]) -> dict[str, str]:
    kind = part.get("type")
    if kind in ("text", "refusal"):
        if not isinstance(part.get(kind), str):
            raise ValueError(f"a {kind} part needs a string under {kind!r}, not {part.get(kind)!r:.80}")
        return {"type": "text", "text": part[kind]}
    if kind in _IMAGE_PARTS:
        source = part.get(kind, part)
        images.append(source.get("url") if isinstance(source, dict) else source)
        return {"type": "image"}
    if kind in ("video", "video_url"):
        raise ValueError("video is not supported; send its frames as images")
    raise ValueError(f"a content part's type must be text or image_url, not {kind!r:.80}")


def _tool_call(call: dict[str, Any], as_text: bool) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a function with a name, not {call!r:.80}")
    given = function.get("arguments") or "{}"
    try:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        arguments = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of a tool call must be a JSON object, not {given!r:.80}")
    return (
        {"type": "function"} | call | {"function": function | {"arguments": text if as_text else arguments}}
    )
