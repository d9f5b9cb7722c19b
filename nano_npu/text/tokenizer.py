"""A model's tokenizer: text to token ids, ids to bytes, and a conversation to text."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers

from nano_npu.model_config import read_tokenizer_config
from nano_npu.text.chat_templates import load_templates, render_continued, render_template
from nano_npu.text.tokenizer_files import find_named_tokens, load_backend, read_text

# A byte-level vocabulary writes printable bytes as themselves and the rest, in order, from U+0100.
_PRINTABLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_UNPRINTABLE_BYTES = sorted(set(range(256)) - _PRINTABLE_BYTES)
_BYTE_OF_STAND_IN = dict(enumerate(_UNPRINTABLE_BYTES, start=0x100))

# Other vocabularies spell a character that they lack as one such token for each of its bytes.
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")

# Options of transformers' `apply_chat_template`, which would otherwise pass for variables of the template.
_TENSOR_OPTIONS = ("return_tensors", "return_dict", "padding", "truncation", "return_assistant_tokens_mask")


class Tokenizer:
    """Text to token ids and back. A folder without a tokenizer gives one that decodes all ids to nothing."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        config = read_tokenizer_config(self.folder)
        try:
            self.named_tokens = find_named_tokens(config)
            self.backend = load_backend(self.folder, config)
            self.templates = load_templates(self.folder, config)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise ValueError(f"cannot read the tokenizer in {self.folder}: {error}") from error
        self.chat_template: str | None = self.templates.get("default")
        self.added = self.backend.get_added_tokens_decoder() if self.backend else {}
        self.special_ids = frozenset(token_id for token_id, token in self.added.items() if token.special)
        self._decoder_json = ""  # the library shows a decoder's steps only in its saved form
        if self.backend and self.backend.decoder:
            self._decoder_json = self.backend.decoder.__getstate__().decode()

        # Scripts know these from transformers.
        self.bos_token = self.named_tokens.get("bos_token")
        self.eos_token = self.named_tokens.get("eos_token")
        self.pad_token = self.named_tokens.get("pad_token")
        self.bos_token_id = self.convert_tokens_to_ids(self.bos_token)
        self.eos_token_id = self.convert_tokens_to_ids(self.eos_token)
        self.pad_token_id = self.convert_tokens_to_ids(self.pad_token)

    def require(self, purpose: str) -> tokenizers.Tokenizer:
        """The backend, or an error which says that `purpose` needs one."""
        if self.backend is None:
            raise ValueError(
                f"{purpose} needs a tokenizer, but {self.folder} has neither tokenizer.json nor vocab.json "
                "with merges.txt; add the model's own, or work with token ids"
            )
        return self.backend

    def use_chat_template(self, file_or_text: str) -> None:
        """Put the user's template in the place of all the model's own."""
        source = file_or_text
        if "{{" not in source and "{%" not in source:
            if not Path(source).is_file():
                raise ValueError(f"chat_template is neither a file nor Jinja text: {source!r:.200}")
            source = read_text(Path(source))
        self.chat_template = source
        self.templates = {"default": source}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise ValueError(f"the prompt must be a string, not {text!r:.80}")
        return self.encode_with(self.require("text"), text, add_special_tokens)

    @staticmethod
    def encode_with(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid Unicode: it has the lone surrogate {text[error.start]!a}; remove it"
            ) from None
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def decode(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        if self.backend is None:
            return ""
        ids = list(ids) if isinstance(ids, Iterable) else [ids]
        return self.backend.decode(ids, skip_special_tokens)

    def batch_decode(self, sequences: Iterable[Any], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str] | None) -> Any:
        """The id of one token, or a list for several. None stands for a token that does not exist."""
        if tokens is None or self.backend is None:
            return None
        if isinstance(tokens, str):
            return self.backend.token_to_id(tokens)
        return [self.backend.token_to_id(token) for token in tokens]

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the text, which may be part of a character. Unused ids add nothing."""
        if self.backend is None:
            return b""
        if token_id in self.added:
            return self.added[token_id].content.encode()
        token = self.backend.id_to_token(token_id)
        if token is None:
            return b""
        if '"ByteLevel"' in self._decoder_json:
            return _from_byte_level(token)
        if '"ByteFallback"' in self._decoder_json and (match := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(match[1])
        if not self._decoder_json:  # without a decoder, the library joins tokens with spaces
            return f" {token}".encode()
        # Decoders drop the space before the first word, so let another word go first.
        return self.backend.decoder.decode(["a", token])[1:].encode()

    def apply_chat_template(
        self,
        conversation: Any,
        tools: list[dict[str, Any]] | None = None,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As transformers' method: the text or ids of a conversation, or of each in a list of them."""
        for option in _TENSOR_OPTIONS:
            if kwargs.get(option):
                raise ValueError(f"apply_chat_template gives plain lists of ids; remove {option}")

        def apply(messages: Any) -> str | list[int]:
            text = self.render_chat(messages, tools, add_generation_prompt, **kwargs)
            return self.encode(text, add_special_tokens=False) if tokenize else text

        if conversation and isinstance(conversation[0], list | tuple):
            return [apply(messages) for messages in conversation]
        return apply(conversation)

    def render_chat(
        self,
        /,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        chat_template: str | None = None,
        continue_final_message: bool = False,
        **kwargs: Any,
    ) -> str:
        """The text of a conversation, special tokens included. `kwargs` are variables of the template."""
        variables = {
            "documents": None,
            **self.named_tokens,
            **kwargs,
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        render = render_continued if continue_final_message else render_template
        return render(self.choose_template(tools, chat_template), variables)

    def choose_template(self, tools: list[dict[str, Any]] | None, name_or_text: str | None) -> str:
        if name_or_text:
            return self.templates.get(name_or_text, name_or_text)
        if tools and self.templates.get("tool_use"):
            return self.templates["tool_use"]
        if not self.chat_template:
            raise ValueError(
                f"{self.folder} has no chat template to use by default; give one as chat_template or "
                "--chat-template, or send a plain prompt"
            )
        return self.chat_template


def _from_byte_level(token: str) -> bytes:
    try:
        return token.translate(_BYTE_OF_STAND_IN).encode("latin-1")
    except UnicodeEncodeError:  # a special token that was written into the vocabulary as it is
        return token.encode()
