"""A logits processor that makes a tiny model say or suffer what a request's `vllm_xargs` ask for."""

import time

from nano_npu import LogitsProcessor

EOS = 258  # as in tiny.py, whose other tokens are the bytes


class Puppet(LogitsProcessor):
    @classmethod
    def applies_to(cls, params):
        if unknown := (params.extra_args or {}).keys() - {"say", "sleep", "nan"}:
            raise ValueError(f"the puppet does not know {min(unknown)}")
        return bool(params.extra_args)

    def apply(self, logits, states, outputs):
        for row, params, output in zip(logits, states, outputs, strict=True):
            wish = params.extra_args
            if "say" in wish:
                row[[*wish["say"].encode(), EOS][len(output)]] += 1e4
            if len(output) == wish.get("nan"):
                row[0] = float("nan")
        time.sleep(max(params.extra_args.get("sleep", 0) for params in states))
        return logits
