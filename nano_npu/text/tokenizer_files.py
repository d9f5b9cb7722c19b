"""Builds a `tokenizers.Tokenizer` from a model's files, old or new. No code of the model's is run."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from nano_npu.model_config import read_json, read_json_if_present, refuse_lfs_pointer

_WORD_PATTERNS = Path(__file__).parents[1] / "models" / "word_patterns.json"
_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    try:
        return path.read_text(encoding="utf-8-sig")  # some Windows editors write a byte-order mark
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def find_named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """The texts of `bos_token` and its kin, which are saved as strings or as objects."""
    named = {}
    for name, token in config.items():
        if not name.endswith("_token"):
            continue
        text = token["content"] if isinstance(token, dict) else token
        if isinstance(text, str):  # add_bos_token, for one, is a switch
            named[name] = text
    return named


def load_backend(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer | None:
    """From tokenizer.json, or else from vocab.json and merges.txt. None if the folder has neither."""
    if (folder / "tokenizer.json").exists():
        backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
        backend.no_truncation()  # both may have been saved from training
        backend.no_padding()
        _add_missing_tokens(backend, folder, config)
        return backend
    if (folder / "vocab.json").exists():
        backend = _byte_level_bpe(folder, config)
        _add_missing_tokens(backend, folder, config)
        _prepend_bos_if_asked(backend, config)
        return backend
    return None


def _add_missing_tokens(backend: tokenizers.Tokenizer, folder: Path, config: dict[str, Any]) -> None:
    """Add the tokens that only the folder's other files know."""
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


def _prepend_bos_if_asked(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    bos = find_named_tokens(config).get("bos_token")
    if bos and config.get("add_bos_token"):
        token = {"id": "bos", "ids": [backend.token_to_id(bos)], "tokens": [bos]}
        backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[token])


def _byte_level_bpe(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    word_pattern = _word_pattern(config)
    merges = _read_merges(folder / "merges.txt")
    vocab = _read_vocab(folder / "vocab.json")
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


def _word_pattern(config: dict[str, Any]) -> str | None:
    """How text is split into words, or None for the byte-level pre-tokenizer's built-in way.

    vocab.json and merges.txt do not say; the tokenizer's class implies it. The table is kept with the
    families, and is JSON because importing `models` would load torch.
    """
    patterns = read_json(_WORD_PATTERNS)
    tokenizer_class = str(config.get("tokenizer_class")).removesuffix("Fast")
    if tokenizer_class not in patterns:
        raise ValueError(
            f"without tokenizer.json, tokenizer_config.json must name one of {', '.join(patterns)} "
            f"as its tokenizer_class, not {tokenizer_class}"
        )
    return patterns[tokenizer_class]


def _read_merges(path: Path) -> list[Any]:
    lines = read_text(path).splitlines()
    merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    if not merges or any(len(pair) != 2 for pair in merges):
        raise ValueError("merges.txt must list pairs of tokens")
    return merges


def _read_vocab(path: Path) -> dict[str, int]:
    vocab = read_json(path)
    if not vocab or any(type(token_id) is not int for token_id in vocab.values()):
        raise ValueError("vocab.json must map tokens to integers")
    return vocab
