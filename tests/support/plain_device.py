"""A port from outside the package, with nothing but the definitions and no graphs."""

import torch

from nano_npu.device import Device


class Plain(Device):
    name = "plain"

    def __init__(self, options):
        super().__init__(options, torch.device("cpu"))
