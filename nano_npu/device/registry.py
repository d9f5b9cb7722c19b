"""From the option `device` to a `Device`."""

import pkgutil
from collections.abc import Sequence

from nano_npu.device.ascend import has_card
from nano_npu.device.base import Device, DeviceOptions

# A class, or its "module:Class", which is imported only when it is asked for.
DEVICES: dict[str, type[Device] | str] = {
    "npu": "nano_npu.device.ascend:Npu",
    "cpu": "nano_npu.cpu.device:Cpu",
}


def register_device(name: str, device_class: type[Device]) -> None:
    """Let `device=name` choose this subclass of `Device`."""
    if not isinstance(name, str) or name in ("", "auto") or ":" in name:
        raise ValueError(f"a device needs a name without a colon, other than 'auto', not {name!r}")
    DEVICES[name] = _checked(device_class, name)


def open_device(
    name: str, dtype: str, model_dtype: str, index: int, seed: int, fallback_ops: Sequence[str] = ()
) -> Device:
    """The device that the options ask for. `auto` is the CPU only when there is no sign of a card."""
    options = DeviceOptions(dtype, model_dtype, index, seed, fallback_ops)
    if name == "auto":
        name = "npu" if has_card() else "cpu"
    return _find(name)(options)  # type: ignore[call-arg]  # a port's constructor takes the options alone


def importable_name(name: str) -> str:
    """What another process must ask for to get this device, since nothing is registered there."""
    entry = DEVICES.get(name, name)
    if isinstance(entry, str):
        return name
    if entry.__module__ == "__main__" or "<locals>" in entry.__qualname__:
        raise ValueError(
            f"the other ranks cannot import the device {name!r}; define {entry.__name__} "
            "at the top level of a module on PYTHONPATH, not in the main script or a function"
        )
    return f"{entry.__module__}:{entry.__qualname__}"


def _find(name: str) -> type[Device]:
    entry = DEVICES.get(name, name)
    if not isinstance(entry, str):
        return entry
    if ":" not in entry:
        raise ValueError(f"device must be one of auto, {', '.join(DEVICES)}, or module:Class, not {name!r}")
    try:
        found = pkgutil.resolve_name(entry)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"cannot load the device {name!r} ({error}); "
            "write it as module:Class, with the module on PYTHONPATH"
        ) from error
    return _checked(found, name)


def _checked(found: object, name: str) -> type[Device]:
    if not (isinstance(found, type) and issubclass(found, Device)) or found is Device:
        raise ValueError(f"the device {name!r} must be a subclass of nano_npu.device.Device")
    return found
