"""Everything that differs from one chip to another. No other module asks which device it is on.

This file turns the option `device` into a `Device`. base.py has that class, and ascend.py the card.
fallbacks.py runs an operator's definition (reference implementation) in place of a missing kernel.
parallel.py has the groups of ranks and their collectives, and host_memory.py finds the free host memory.
"""

# ruff: noqa: F401
from collections.abc import Sequence

from nano_npu.config import import_class, importable_name
from nano_npu.device.ascend import has_card
from nano_npu.device.base import GIB, Device, DeviceOptions, Download
from nano_npu.device.fallbacks import CannotCapture

# Each entry is a class, or a "module:Class" that is imported only when the device is opened.
DEVICES: dict[str, type[Device] | str] = {
    "npu": "nano_npu.device.ascend:Npu",
    "cpu": "nano_npu.cpu.device:Cpu",
}


def register_device(name: str, device_class: type[Device]) -> None:
    """Let `device=name` choose this subclass of `Device`."""
    if not isinstance(name, str) or name in ("", "auto") or ":" in name:
        raise ValueError(f"a device needs a name without a colon, other than 'auto', not {name!r}")
    DEVICES[name] = _find(device_class)


def open_device(
    name: str, dtype: str, model_dtype: str, index: int, seed: int, fallback_ops: Sequence[str] = ()
) -> Device:
    """Open the named device. `auto` chooses the CPU only when there is no sign of a card."""
    options = DeviceOptions(dtype, model_dtype, index, seed, fallback_ops)
    if name == "auto":
        name = "npu" if has_card() else "cpu"
    if name not in DEVICES and ":" not in name:
        raise ValueError(f"device must be one of auto, {', '.join(DEVICES)}, or module:Class, not {name!r}")
    return _find(DEVICES.get(name, name))(options)  # type: ignore[call-arg]  # a port takes only the options


def portable_device(name: str) -> str:
    """Return the name under which another process finds this device, since nothing is registered there."""
    entry = DEVICES.get(name, name)
    return name if isinstance(entry, str) else importable_name(entry, "device")


def _find(entry: type | str) -> type[Device]:
    found = import_class(entry, Device, "device")
    if found is Device:
        raise ValueError(f"the device {entry!r} must be a subclass of Device")
    return found
