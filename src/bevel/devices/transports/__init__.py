"""The ways to reach a device. Each puts the agent there, starts it, and gives its byte stream."""

from __future__ import annotations

from collections.abc import Callable

from bevel.devices.transports.adb import Adb
from bevel.devices.transports.base import Address, Transport
from bevel.devices.transports.local import Local
from bevel.devices.transports.qemu import Qemu
from bevel.devices.transports.ssh import Ssh
from bevel.errors import InputError

__all__ = ["Transport", "transport_for"]

_SCHEMES: dict[str, Callable[[Address], Transport]] = {
    "local": Local,
    "ssh": Ssh,
    "adb": Adb,
    "qemu": Qemu,
}


def transport_for(url: object) -> Transport:
    address = Address(url.strip()) if isinstance(url, str) and "\0" not in url else None
    if not address or address.scheme not in _SCHEMES:
        raise InputError(
            f"{url!r} is not a device. Give local, ssh://[USER@]HOST[:PORT], adb://[SERIAL] "
            "or qemu://TARGET."
        )
    transport = _SCHEMES[address.scheme](address)
    address.refuse_unread_options()
    return transport
