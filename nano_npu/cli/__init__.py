"""The `nano-npu` command."""

from nano_npu.cli.commands import bench, main, serve

__all__ = ["bench", "main", "serve"]
