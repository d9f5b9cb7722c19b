"""What differs from one chip to another. Nothing else asks which device it is on.

base.py has `Device`, protocols.py what a port hands to it, and ascend.py the card. fallbacks.py puts a
definition in a kernel's place. limits.py states what the card refuses, and op_checks.py holds calls to that.
"""

from nano_npu.device.base import GIB, Device, DeviceOptions, Download
from nano_npu.device.fallbacks import CannotCapture
from nano_npu.device.registry import open_device, register_device

__all__ = ["GIB", "CannotCapture", "Device", "DeviceOptions", "Download", "open_device", "register_device"]
