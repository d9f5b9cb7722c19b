"""The marks that give a reply its structure."""

import re

THINK = "<think>"
END_THINK = "</think>"

_MARK = re.compile(r"</?(think|tool_call|arg_key|arg_value)>|<｜tool▁(calls?▁\w+|sep)｜>|｜DSML｜")  # noqa: RUF001


def is_mark(token: str) -> bool:
    """Whether parsers and grammars must take a token as text, even where a tokenizer calls it special."""
    return bool(_MARK.fullmatch(token))
