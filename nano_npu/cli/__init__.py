"""The `nano-npu` command. The benchmarks share its `flags`, which therefore import none of the `commands`."""

from nano_npu.cli.commands import bench, main, serve

__all__ = ["bench", "main", "serve"]
