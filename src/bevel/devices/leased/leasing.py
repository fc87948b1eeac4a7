"""From a farm:// address to a device of whichever kind the tracker grants."""

from __future__ import annotations

from bevel.devices.leased.devices import LeasedAgent, LeasedDevice
from bevel.devices.leased.facts import AgentFacts
from bevel.devices.leased.tenancy import Tenancy
from bevel.devices.transports.base import DeviceUrl


def connect_farm(address: DeviceUrl, timeout: float) -> LeasedDevice:
    return _lease(Tenancy.of(address, timeout))


def lease_another(device: LeasedDevice, is_spare: bool) -> LeasedDevice:
    """One more of the same key and kind."""
    return _lease(device._tenancy.another(is_spare))


def _lease(tenancy: Tenancy) -> LeasedDevice:
    try:
        facts = tenancy.begin()
        if isinstance(facts, AgentFacts):
            return LeasedAgent(tenancy)
        from bevel.devices.leased.boards import LeasedBoard  # Its import is slow.

        return LeasedBoard(tenancy, facts)
    except BaseException:
        tenancy.close()
        raise
