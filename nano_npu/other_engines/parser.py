"""argparse with vLLM's syntax: underscores for dashes, short flags, and dotted keys into a JSON option."""

import argparse
import difflib
import json
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from nano_npu.other_engines.table import JSON_OPTIONS, RIVALS, ROWS, SHORT_FLAGS

_FLAG = re.compile(r"(?P<flag>--?[a-zA-Z][\w-]*)(?P<keys>(?:\.[\w-]+)*)(?P<equals>=.*)?", re.DOTALL)
_BAD_USAGE = 2  # argparse's exit status


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def literal(text: str) -> Any:
    """An argparse type: a number, list or object if the text is JSON, and otherwise the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return text


class Parser(argparse.ArgumentParser):
    """Call `parse`. A mistake gets one line, and not the usage."""

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        plain = []
        dotted = []
        words = iter(argv)
        for word in words:
            match = _FLAG.fullmatch(word)
            if match is None:
                plain.append(word)
                continue
            flag = SHORT_FLAGS.get(match["flag"], match["flag"]).replace("_", "-")
            if not match["keys"]:
                plain.append(flag + (match["equals"] or ""))
            elif match["equals"]:
                dotted.append((flag, match["keys"], match["equals"].removeprefix("=")))
            else:
                dotted.append((flag, match["keys"], next(words, "--")))

        args, unknown = self.parse_known_args(plain)
        if unknown:
            self._refuse_unknown(unknown)
        self._drop_earlier_rivals(args, plain)
        for flag, keys, text in dotted:
            self._set_key(args, flag, keys, text)
        return args

    def error(self, message: str) -> NoReturn:
        print(f"{self.prog}: error: {message}", file=sys.stderr)
        sys.exit(_BAD_USAGE)

    def _refuse_unknown(self, words: list[str]) -> NoReturn:
        flags = [word.partition("=")[0] for word in words if word.startswith("--")] or words
        close = difflib.get_close_matches(flags[0], self._option_string_actions, n=1, cutoff=0.8)
        hint = f"did you mean {close[0]}?" if close else "--help lists the flags"
        self.error(f"unrecognized arguments: {' '.join(flags)}; {hint}")

    def _drop_earlier_rivals(self, args: argparse.Namespace, words: list[str]) -> None:
        actions = self._option_string_actions
        flags = [word.partition("=")[0] for word in words]
        given = [actions[flag].dest for flag in flags if flag in actions]
        for rivals in RIVALS:
            in_order = [name for name in given if name in rivals]
            for name in in_order:
                if name != in_order[-1]:
                    setattr(args, name, None)

    def _set_key(self, args: argparse.Namespace, flag: str, keys: str, text: str) -> None:
        """`--option.a.b 1` adds {"a": {"b": 1}} to the option's object."""
        name = flag.removeprefix("--").replace("-", "_")
        if name not in vars(args) or name not in (*JSON_OPTIONS, *ROWS):
            self._refuse_unknown([flag + keys])
        if text.startswith("--"):
            self.error(f"argument {flag}{keys}: expected one argument")

        *outer_keys, last_key = (name + keys).split(".")
        target = vars(args)
        for key in outer_keys:
            if target.get(key) is None:
                target[key] = {}
            target = target[key]
            if not isinstance(target, dict):
                self.error(f"argument {flag}{keys}: {key} is {target!r:.80}, which is not a JSON object")
        target[last_key] = literal(text)
