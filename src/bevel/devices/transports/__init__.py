"""The ways to reach a device. Each puts the agent there, starts it, and gives its byte stream."""

from __future__ import annotations

from collections.abc import Callable

from bevel.devices.transports.adb import Adb
from bevel.devices.transports.base import DeviceUrl, Transport
from bevel.devices.transports.local import LocalTransport
from bevel.devices.transports.qemu import Qemu
from bevel.devices.transports.ssh import Ssh

__all__ = ["SCHEMES", "Transport"]

SCHEMES: dict[str, Callable[[DeviceUrl], Transport]] = {
    "local": LocalTransport,
    "ssh": Ssh,
    "adb": Adb,
    "qemu": Qemu,
}
