"""The program of a rank that rank 0 starts."""

from nano_npu.workers.worker import main

main()
