"""Turns what users send (text, token ids, conversations and images) into the engine's `Prompt`."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from nano_npu.model_config import ModelConfig
from nano_npu.request import Prompt, SamplingParams, as_token_ids
from nano_npu.text.chat_templates import Message, TemplateTraits
from nano_npu.text.grammars import check_can_constrain, to_grammar
from nano_npu.text.messages import MessageConverter, is_list_of_dicts
from nano_npu.text.special_tokens import Masks, Span, SpecialTokens
from nano_npu.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nano_npu.text.image_processor import ImageProcessor

_RESERVED_VARIABLES = {
    "messages",
    "tools",
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
}


class Chat(NamedTuple):
    """A rendered conversation, and the images for its placeholders as they were sent."""

    text: str
    images: list[Any]
    typed: Sequence[Span] = ()  # special tokens typed by a user or a tool, which must stay plain text


class PromptBuilder:
    """Makes one model's prompts. Its methods raise ValueError for invalid input."""

    def __init__(
        self,
        model_config: ModelConfig,
        max_image_tokens: int,
        allowed_image_hosts: Sequence[str] = (),
        allow_paths: bool = False,
        escape_special_tokens: bool = True,
        max_images: int | None = None,
    ) -> None:
        self.model_config = model_config
        self.max_image_tokens = max_image_tokens
        self.allowed_image_hosts = allowed_image_hosts
        self.allow_paths = allow_paths
        self.escape_special_tokens = escape_special_tokens
        self.max_images = max_images  # in one prompt
        self.takes_images = bool(model_config.get("vision_config"))

    @cached_property
    def max_model_len(self) -> int:
        """The limit on a prompt.

        Assign the engine's value once known, so that oversized prompts fail early.
        """
        return self.model_config.context_len

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model_config.tokenizer_folder)

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        return SpecialTokens(self.tokenizer)

    @cached_property
    def image_processor(self) -> "ImageProcessor":
        # Imported late, here and in `from_ids`, so that work on text alone never loads pillow.
        from nano_npu.text.image_processor import ImageProcessor

        return ImageProcessor(self.model_config, self.max_image_tokens)

    def check(self, params: SamplingParams) -> None:
        """Reject stop strings and structured output if the model cannot support them, or they are invalid."""
        if params.stop:
            self.tokenizer.require("stop")
        if params.structured_outputs is not None:
            check_can_constrain(self.tokenizer, self.model_config)
            to_grammar(params.structured_outputs)

    def from_ids(self, ids: Any, images: Sequence[Any] = ()) -> Prompt:
        """Make a prompt from `ids`, which must contain one placeholder token for each image."""
        ids = as_token_ids("the prompt", ids)
        self._check_images(images)
        if not self.takes_images:
            return Prompt(ids)
        placeholder = self.model_config.image_token_id
        num_placeholders = ids.count(placeholder)
        if num_placeholders != len(images):
            raise ValueError(
                f"the prompt has {num_placeholders} image placeholders (token {placeholder}) but "
                f"{len(images)} images; give one image for each, and in a chat put them in user messages"
            )
        if not images:
            return Prompt(ids)

        from nano_npu.text.images import ImageLoader

        loader = ImageLoader(self.allowed_image_hosts, self.allow_paths)
        return self.image_processor.expand(ids, images, loader, self.max_model_len)

    def from_text(self, text: str, images: Sequence[Any] = (), add_special_tokens: bool = True) -> Prompt:
        return self.from_ids(self.tokenizer.encode(text, add_special_tokens), images)

    def from_rendered(self, chat: Chat) -> Prompt:
        if chat.typed:
            return self.from_ids(self.special_tokens.encode(chat.text, chat.typed), chat.images)
        return self.from_text(chat.text, chat.images, add_special_tokens=False)  # the template adds them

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
        variables = template_variables(chat_template_kwargs)
        _check_chat_types(messages, tools, chat_template)
        source = self.tokenizer.choose_template(tools, chat_template)

        def render(turns: list[Message], **options: bool) -> str:
            return self.tokenizer.render_chat(
                turns, tools or None, chat_template=source, **options | variables
            )

        masks = Masks(self.special_tokens, self.max_model_len)
        traits = TemplateTraits(source, render)
        converter = MessageConverter(traits, masks, self.escape_special_tokens, self.takes_images)
        messages = converter.convert(messages)
        self._check_images(converter.images)

        rendered = render(
            messages,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        text, typed = masks.restore(rendered)
        return Chat(text, converter.images, typed)

    def _check_images(self, images: Sequence[Any]) -> None:
        if images and not self.takes_images:
            raise ValueError("this model takes only text; remove the images, or use a vision model")
        if self.max_images is not None and len(images) > self.max_images:
            raise ValueError(f"the prompt has {len(images)} images, but max_images is {self.max_images}")


def template_variables(given: Any) -> dict[str, Any]:
    """Check `chat_template_kwargs`, and return it as a dict."""
    if given is None:
        return {}
    if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
        raise ValueError(f"chat_template_kwargs must be a dict of variables, not {given!r:.80}")
    if reserved := _RESERVED_VARIABLES & given.keys():
        raise ValueError(f"chat_template_kwargs cannot set {min(reserved)}; remove it")
    return given


def _check_chat_types(messages: Any, tools: Any, chat_template: Any) -> None:
    if not messages or not is_list_of_dicts(messages):
        raise ValueError(
            f"messages must be a list of one or more dicts with a role and content, not {messages!r:.80}"
        )
    if tools is not None and not is_list_of_dicts(tools):
        raise ValueError(f"tools must be a list of dicts, not {tools!r:.80}")
    if not isinstance(chat_template, str | None):
        raise ValueError(f"chat_template must be a template's text, not {chat_template!r:.80}")
