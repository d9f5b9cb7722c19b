"""A small tokenizer that is not byte-level."""

import tokenizers
from tokenizers import decoders, normalizers


def write_sentencepiece(folder):
    """A tokenizer like Llama 2's: a mark for each space, one before the text, and bytes as a last resort."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab", "▁ab"]
    merges = [("▁", "a"), ("▁a", "b"), ("a", "b")]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
