"""A model's tokenizer and chat template, read from its folder. No code of the model's is run."""

import json
import re
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2.ext
import jinja2.sandbox
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from nano_npu.model_config import read_json

# vocab.json and merges.txt do not say how text is split into words; the tokenizer's class implies it.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|\p{N}"
    r"| ?[^\sLETTER\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORD_PATTERNS = {
    "Qwen2Tokenizer": _QWEN_WORDS.replace("LETTER", r"\p{L}"),
    "Qwen3_5Tokenizer": _QWEN_WORDS.replace("LETTER", r"\p{L}\p{M}"),
    "GPT2Tokenizer": None,  # the byte-level pre-tokenizer's own
}
_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")

# A byte-level vocabulary writes printable bytes as themselves and the rest, in order, from U+0100.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_UNPRINTABLE = dict(enumerate(sorted(set(range(256)) - _PRINTABLE), 256))


class Tokenizer:
    """Text to token ids and back. A folder without a tokenizer gives one that decodes all ids to nothing."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = folder = Path(folder)
        config = _read_if_present(folder / "special_tokens_map.json")
        config |= _read_if_present(folder / "tokenizer_config.json")
        try:
            self.named_tokens = _named_tokens(config)
            self.backend = _load_backend(folder, config, self.named_tokens)
            self.templates = _load_templates(folder, config)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise ValueError(
                f"cannot read the tokenizer in {folder} ({error}); mend its files or download them again"
            ) from error
        self.chat_template: str | None = self.templates.get("default")
        self.added = self.backend.get_added_tokens_decoder() if self.backend else {}
        self.special_ids = frozenset(token_id for token_id, token in self.added.items() if token.special)
        decoder = self.backend and self.backend.decoder
        self._decoder_steps = decoder.__getstate__().decode() if decoder else ""

    def require(self, purpose: str) -> tokenizers.Tokenizer:
        if self.backend is None:
            raise ValueError(
                f"{purpose} needs a tokenizer, but {self.folder} has neither tokenizer.json nor vocab.json "
                "with merges.txt; add the model's own, or work with token ids"
            )
        return self.backend

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise ValueError(f"the prompt must be a string, not {text!r:.80}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid Unicode: it has the lone surrogate {text[error.start]!a}; remove it"
            ) from None
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        return self.require("text").encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(ids, skip_special_tokens) if self.backend else ""

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the text, which may be part of a character. Unused ids add nothing."""
        if token_id in self.added:
            return self.added[token_id].content.encode()
        if self.backend is None or (token := self.backend.id_to_token(token_id)) is None:
            return b""
        if '"ByteLevel"' in self._decoder_steps:
            try:
                return token.translate(_UNPRINTABLE).encode("latin-1")
            except UnicodeEncodeError:  # a special token that was written into the vocabulary as it is
                return token.encode()
        if '"ByteFallback"' in self._decoder_steps and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        # Decoders drop the space before the first word, so let another word go first.
        return (
            self.backend.decoder.decode(["a", token])[1:] if self._decoder_steps else " " + token
        ).encode()

    def render_chat(
        self,
        /,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        chat_template: str | None = None,
        **kwargs: Any,
    ) -> str:
        """The text of a conversation, special tokens included. `kwargs` are variables of the template."""
        source = chat_template or (tools and self.templates.get("tool_use")) or self.chat_template
        if not source:
            raise ValueError(
                f"{self.folder} has no chat template; add a chat_template.jinja, or send a plain prompt"
            )
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            return _compile(source).render({"documents": None} | self.named_tokens | kwargs | variables)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"the chat template is broken at line {error.lineno}: {error}") from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"the chat template cannot render these messages: {error}") from error


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its kin, which are saved as strings or as objects."""
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    texts = {name: token["content"] if isinstance(token, dict) else token for name, token in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _load_backend(folder: Path, config: dict[str, Any], named: dict[str, str]) -> tokenizers.Tokenizer | None:
    whole = (folder / "tokenizer.json").exists()
    if whole:
        backend = tokenizers.Tokenizer.from_str(_read_text(folder / "tokenizer.json"))
        backend.no_truncation()
        backend.no_padding()
    elif (folder / "vocab.json").exists():
        backend = _byte_level_bpe(folder, config)
    else:
        return None

    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = config.get("added_tokens_decoder") or {
        token_id: {"content": text}
        for text, token_id in _read_if_present(folder / "added_tokens.json").items()
    }
    for token_id in sorted(listed, key=int):
        fields = {key: value for key, value in listed[token_id].items() if key in _ADDED_TOKEN_FIELDS}
        if (text := fields["content"]) not in known:
            known.add(text)
            backend.add_tokens([tokenizers.AddedToken(**fields)])
            if backend.token_to_id(text) != int(token_id):
                raise ValueError(f"the added token {text} is listed as id {token_id}, which does not fit")
    backend.add_special_tokens([text for text in named.values() if text and text not in known])

    if not whole and config.get("add_bos_token") and (bos := named.get("bos_token")):
        first = {"id": "bos", "ids": [backend.token_to_id(bos)], "tokens": [bos]}
        backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[first])
    return backend


def _byte_level_bpe(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    kind = str(config.get("tokenizer_class")).removesuffix("Fast")
    if kind not in _WORD_PATTERNS:
        raise ValueError(
            f"without tokenizer.json, tokenizer_config.json must name one of {', '.join(_WORD_PATTERNS)} "
            f"as its tokenizer_class, not {kind}"
        )
    lines = _read_text(folder / "merges.txt").splitlines()
    merges: list[Any] = [tuple(line.split()) for line in lines if line.strip() and line[:8] != "#version"]
    vocab = read_json(folder / "vocab.json")
    if not merges or {len(pair) for pair in merges} != {2}:
        raise ValueError("merges.txt must list pairs of tokens")
    if {type(token_id) for token_id in vocab.values()} != {int}:
        raise ValueError("vocab.json must map tokens to integers")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    words = _WORD_PATTERNS[kind]
    steps: list[Any] = [pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")), use_regex=not words)]
    if words:
        backend.normalizer = normalizers.NFC()
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(words), "isolated"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend


def _load_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """The chat templates by name, from the newest of the three places that have held them."""
    if (path := folder / "chat_template.jinja").exists():
        return {"default": _read_text(path)}
    found = (config | _read_if_present(folder / "chat_template.json")).get("chat_template") or []
    if isinstance(found, str):
        return {"default": found}
    return {entry["name"]: entry["template"] for entry in found}


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox.from_string(source)
