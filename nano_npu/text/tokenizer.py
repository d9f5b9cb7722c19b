"""A model's tokenizer: loading its files, and converting text to ids, ids to bytes, and a chat to text."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from nano_npu.model_config import read_json, read_json_if_present, read_text, read_tokenizer_config
from nano_npu.text.chat_templates import compile_template, load_templates, render_continued, render_template

# A byte-level vocabulary writes printable bytes as themselves and the rest, in order, from U+0100.
_PRINTABLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_UNPRINTABLE_BYTES = sorted(set(range(256)) - _PRINTABLE_BYTES)
_BYTE_OF_STAND_IN = dict(enumerate(_UNPRINTABLE_BYTES, start=0x100))

# Other vocabularies write an unknown character as one such token for each of its bytes.
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")

# Options of transformers' `apply_chat_template`, which would otherwise be taken as template variables.
_TENSOR_OPTIONS = ("return_tensors", "return_dict", "padding", "truncation", "return_assistant_tokens_mask")

_WORD_PATTERNS = Path(__file__).parents[1] / "models" / "word_patterns.json"
_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """Converts text to token ids and back. If the folder has no tokenizer, all ids decode to ""."""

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
        self.drops_first_space = False
        self._decoder_json = ""  # the library shows a decoder's steps only in its saved form
        if self.backend and self.backend.decoder:
            self._decoder_json = self.backend.decoder.__getstate__().decode()
            # SentencePiece marks a text's first word with a space, and its decoder drops that space.
            self.drops_first_space = self.backend.decoder.decode(["▁a"]) == "a"

        # The same attributes as transformers' tokenizers have, for users' scripts.
        self.bos_token = self.named_tokens.get("bos_token")
        self.eos_token = self.named_tokens.get("eos_token")
        self.pad_token = self.named_tokens.get("pad_token")
        self.bos_token_id = self.convert_tokens_to_ids(self.bos_token)
        self.eos_token_id = self.convert_tokens_to_ids(self.eos_token)
        self.pad_token_id = self.convert_tokens_to_ids(self.pad_token)

    def require(self, purpose: str) -> tokenizers.Tokenizer:
        """Return the backend, or raise an error which says that `purpose` needs a tokenizer."""
        if self.backend is None:
            raise ValueError(
                f"{purpose} needs a tokenizer, but {self.folder} has neither tokenizer.json nor vocab.json "
                "with merges.txt; add the model's own, or work with token ids"
            )
        return self.backend

    def use_chat_template(self, file_or_text: str) -> None:
        """Replace all the model's templates with the user's template."""
        source = file_or_text
        if "{{" not in source and "{%" not in source:
            if not Path(source).is_file():
                raise ValueError(f"chat_template is neither a file nor Jinja text: {source!r:.200}")
            source = read_text(Path(source))
        compile_template(source)  # report a syntax error now, and not at every chat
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
        """Return the id of one token, or a list for several. A token that does not exist gives None."""
        if tokens is None or self.backend is None:
            return None
        if isinstance(tokens, str):
            return self.backend.token_to_id(tokens)
        return [self.backend.token_to_id(token) for token in tokens]

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that a token adds to the text, maybe part of a character. Unused ids give none."""
        if self.backend is None:
            return b""
        if token_id in self.added:
            return self.added[token_id].content.encode()
        token = self.backend.id_to_token(token_id)
        if token is None:
            return b""
        if '"ByteLevel"' in self._decoder_json:
            try:
                return token.translate(_BYTE_OF_STAND_IN).encode("latin-1")
            except UnicodeEncodeError:  # a special token that was written into the vocabulary as it is
                return token.encode()
        if '"ByteFallback"' in self._decoder_json and (match := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(match[1])
        if not self._decoder_json:  # without a decoder, the library joins tokens with spaces
            return f" {token}".encode()
        # Decoders drop the space before the first word, so decode after a dummy word.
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
        """Like transformers' method: return the text or ids of a conversation, or of each one in a list."""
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
        """Return a conversation's text, with special tokens. `kwargs` are variables of the template."""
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


# Loading a tokenizer from a model's files, in old or new formats. No code from the model's folder is run.


def find_named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return the texts of `bos_token` and similar tokens, which are saved as strings or as objects."""
    named = {}
    for name, token in config.items():
        if not name.endswith("_token"):
            continue
        text = token["content"] if isinstance(token, dict) else token
        if isinstance(text, str):  # skip switches, such as add_bos_token
            named[name] = text
    return named


def load_backend(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer | None:
    """Load tokenizer.json, or else vocab.json and merges.txt. Returns None if the folder has neither."""
    if (folder / "tokenizer.json").exists():
        backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
        backend.no_truncation()  # both may have been saved from training
        backend.no_padding()
    elif (folder / "vocab.json").exists():
        backend = _byte_level_bpe(folder, config)
    else:
        return None
    _add_missing_tokens(backend, folder, config)

    # add_bos_token overrides tokenizer.json, as in transformers 4, for which such folders were made.
    if bos := find_named_tokens(config).get("bos_token"):
        bos_ids = [backend.token_to_id(bos)]
        adds_bos = backend.encode("").ids[:1] == bos_ids
        if config.get("add_bos_token") is (not adds_bos):
            token = {"id": "bos", "ids": bos_ids, "tokens": [bos]}
            pieces = "$A" if adds_bos else "bos $A"
            backend.post_processor = processors.TemplateProcessing(pieces, special_tokens=[token])
    return backend


def _add_missing_tokens(backend: tokenizers.Tokenizer, folder: Path, config: dict[str, Any]) -> None:
    """Add the tokens that are listed only in the folder's other files."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = config.get("added_tokens_decoder")
    if not listed:
        ids_by_text = read_json_if_present(folder / "added_tokens.json")
        listed = {token_id: {"content": text} for text, token_id in ids_by_text.items()}

    for token_id in sorted(listed, key=int):  # a new token takes the next free id, so order matters
        fields = {key: value for key, value in listed[token_id].items() if key in _ADDED_TOKEN_FIELDS}
        text = fields["content"]
        if text in known:
            continue
        known.add(text)
        backend.add_tokens([tokenizers.AddedToken(**fields)])
        if backend.token_to_id(text) != int(token_id):
            raise ValueError(f"the added token {text} is listed as id {token_id}, which does not fit")

    named = find_named_tokens(config).values()
    backend.add_special_tokens([text for text in named if text and text not in known])


def _byte_level_bpe(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    # The two files do not say how text is split into words: the tokenizer's class implies it. The table is
    # kept with the families, and is JSON because importing `models` would load torch.
    patterns = read_json(_WORD_PATTERNS)
    tokenizer_class = str(config.get("tokenizer_class")).removesuffix("Fast")
    if tokenizer_class not in patterns:
        raise ValueError(
            f"without tokenizer.json, tokenizer_config.json must name one of {', '.join(patterns)} "
            f"as its tokenizer_class, not {tokenizer_class}"
        )
    word_pattern = patterns[tokenizer_class]  # None is the byte-level pre-tokenizer's own pattern

    lines = read_text(folder / "merges.txt").splitlines()
    merges: Any = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    if set(map(len, merges)) != {2}:
        raise ValueError("merges.txt must list pairs of tokens")
    vocab = read_json(folder / "vocab.json")
    if set(map(type, vocab.values())) != {int}:
        raise ValueError("vocab.json must map tokens to integers")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))

    steps: list[Any] = []
    if word_pattern:
        backend.normalizer = normalizers.NFC()
        steps.append(pre_tokenizers.Split(tokenizers.Regex(word_pattern), "isolated"))
    add_prefix_space = bool(config.get("add_prefix_space"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space, use_regex=not word_pattern))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend
