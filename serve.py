"""Serve a model through an OpenAI-compatible API: `python serve.py --model MODEL`."""

import sys

from nano_npu.cli import serve

if __name__ == "__main__":
    sys.exit(serve(sys.argv[1:]))
