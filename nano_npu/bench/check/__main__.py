"""One rank of the check of the collectives. `compare_collectives` starts it."""

import sys

from nano_npu.bench.check.collectives import run_rank

device_name, folder, rank, size, *fallback_ops = sys.argv[1:]
run_rank(device_name, folder, int(rank), int(size), fallback_ops)
