"""What differs between a card and a CPU. Nothing else asks which device it is on."""

from nano_npu.device.base import GIB, CannotCapture, Device, Download, open_device

__all__ = ["GIB", "CannotCapture", "Device", "Download", "open_device"]
