"""`run.py --values` puts this folder on the path, so that every Python process below it starts here.

It turns `computing()` on as soon as a process has imported torch_npu, and imports nothing heavy before.
"""

import atexit
import sys
from contextlib import ExitStack
from importlib.machinery import PathFinder, SourceFileLoader


class _ComputingLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from null_values import computing

        stack = ExitStack()
        stack.enter_context(computing())
        atexit.register(stack.close)


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch_npu" else None
        if spec is not None:
            spec.loader = _ComputingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
