"""Measure the engine: `python bench.py [offline | serve | gsm8k | check]`."""

import sys

from nano_npu.cli import bench

if __name__ == "__main__":
    sys.exit(bench(sys.argv[1:]))
