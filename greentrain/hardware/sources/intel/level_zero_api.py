"""The part of Level Zero Sysman's C interface that greentrain uses.

Intel's own binding, pyzes, opens the loader at a fixed Debian path, which Aurora's SLES lacks.
"""

from __future__ import annotations

import ctypes
from ctypes import c_char, c_double, c_int32, c_int64, c_uint8, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any, ClassVar, TypeVar

from greentrain.hardware.sensor import NotPermitted, SensorError, Unsupported

LIBRARY = "libze_loader.so.1"
MAX_ITEMS = 1024
UNINITIALISED = 0x78000001
_ERRORS = {0x70010000: NotPermitted, 0x78000003: Unsupported, UNINITIALISED: Unsupported}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Tagged(ctypes.Structure):
    """A struct that starts with its type, and may chain an extension."""

    TYPE: ClassVar[int] = 0
    _fields_: ClassVar[Any] = (("stype", c_int32), ("pNext", c_void_p))  # a subclass's follow these


class CoreProperties(Tagged):
    _fields_ = (
        *_fields(c_uint32, "type vendorId deviceId flags subdeviceId coreClockRate"),
        ("maxMemAllocSize", c_uint64),
        ("unused", c_uint32 * 7),
        ("timerResolution", c_uint64),
        *_fields(c_uint32, "timestampValidBits kernelTimestampValidBits"),
        ("uuid", c_uint8 * 16),
        ("name", c_char * 256),
    )


class DeviceProperties(Tagged):
    TYPE = 0x1
    _fields_ = (
        ("core", CoreProperties),
        ("numSubdevices", c_uint32),
        *_fields(c_char * 64, "serialNumber boardNumber brandName modelName vendorName"),
        ("driverVersion", c_char * 64),
    )


class DeviceExtProperties(Tagged):
    TYPE = 0x2D
    _fields_ = (("uuid", c_uint8 * 16), *_fields(c_uint32, "type flags"))


class PciProperties(Tagged):
    TYPE = 0x2
    _fields_ = (("address", c_uint32 * 4), ("maxSpeed", c_int64 * 2), ("unused", c_uint8 * 3))


class PowerLimit(Tagged):
    TYPE = 0x27
    _fields_ = (
        *_fields(c_int32, "level source limitUnit"),
        *_fields(c_uint8, "enabledStateLocked enabled intervalValueLocked"),
        ("interval", c_int32),
        ("limitValueLocked", c_uint8),
        ("limit", c_int32),
    )


class FrequencyState(Tagged):
    TYPE = 0x1B
    _fields_ = (
        *_fields(c_double, "currentVoltage request tdp efficient actual"),
        ("throttleReasons", c_uint32),
    )


class ProcessState(Tagged):
    TYPE = 0x16
    _fields_ = (
        ("processId", c_uint32),
        *_fields(c_uint64, "memSize sharedSize"),
        ("engines", c_uint32),
    )


class EnergyCounter(ctypes.Structure):
    _fields_ = tuple(_fields(c_uint64, "energy timestamp"))


T = TypeVar("T", bound=Tagged)


@cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(LIBRARY)
    except OSError:
        raise Unsupported(f"no Level Zero ({LIBRARY})") from None


def call(name: str, *arguments: object) -> None:
    function = getattr(library(), f"zes{name}", None)
    if function is None:
        raise Unsupported(f"this Level Zero has no zes{name}")
    if status := function(*arguments) & 0xFFFFFFFF:
        kind = _ERRORS.get(status, SensorError)
        text = {NotPermitted: "no permission", Unsupported: "not supported"}.get(kind, hex(status))
        raise kind(f"Level Zero {name}: {text}")


def get(name: str, handle: c_void_p, kind: type[T], extension: Tagged | None = None) -> T:
    result = kind(kind.TYPE, ctypes.addressof(extension) if extension else None)
    call(name, handle, ctypes.byref(result))
    return result


def listed(name: str, kind: Any, *owner: c_void_p) -> list[Any]:
    """Enumerators are called twice: for the count, and then for the items."""
    count = c_uint32()
    call(name, *owner, ctypes.byref(count), None)
    if count.value > MAX_ITEMS:
        raise SensorError(f"Level Zero {name} counts {count.value}, which cannot be right")
    items = (kind * count.value)()
    for item in items if issubclass(kind, Tagged) else ():
        item.stype = kind.TYPE
    if count.value:
        call(name, *owner, ctypes.byref(count), items)
    return list(items[: count.value])


def handles(name: str, *owner: c_void_p) -> list[c_void_p]:
    return [c_void_p(address) for address in listed(name, c_void_p, *owner) if address]
