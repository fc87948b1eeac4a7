"""A leased microcontroller. Its firmware is built here, and the worker flashes it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from bevel import targets
from bevel.devices.boards.connections import SECONDS_TO_FLASH, Connection, Image, StreamEnded
from bevel.devices.boards.device import BoardDevice
from bevel.devices.boards.files import Board, BoardPort
from bevel.devices.boards.firmware import Firmware
from bevel.devices.failures import Activity
from bevel.devices.leased.channel import PIECE_BYTES
from bevel.devices.leased.devices import LeasedDevice
from bevel.devices.leased.facts import BoardFacts
from bevel.devices.leased.messages import Flash
from bevel.devices.leased.relay import Relay
from bevel.devices.leased.tenancy import Tenancy
from bevel.devices.stream import Ended, Silent
from bevel.errors import DeviceError

_POLLING_SECONDS = 0.02


class LeasedBoard(LeasedDevice, BoardDevice):
    def __init__(self, tenancy: Tenancy, facts: BoardFacts) -> None:
        self._tenancy, self._facts = tenancy, facts
        target, connection = targets.resolve(facts.target), _Relayed(tenancy, facts)
        BoardDevice.__init__(self, tenancy.url, tenancy.timeout, _board(facts), target, connection)

    def _port_code(self) -> bytes | None:
        return self._facts.port.code if self._facts.port else None

    def _explain(self, firmware: Firmware, cause: Exception, activity: Activity) -> DeviceError:
        ended = self._tenancy.explain(activity, self._wire.kernel)
        return ended or super()._explain(firmware, cause, activity)


class _Relayed(Connection):
    def __init__(self, tenancy: Tenancy, facts: BoardFacts) -> None:
        self._tenancy, self._facts = tenancy, facts
        self.is_emulated, self.can_flash = facts.is_emulated, facts.can_flash
        self.seconds_for_a_byte = facts.seconds_for_a_byte
        self._relay: Relay | None = None
        self._may_have_firmware = False

    def open(self) -> bool:
        if not (self._relay and self._relay.is_open):
            self.close()
            facts = self._tenancy.start()
            self._may_have_firmware = isinstance(facts, BoardFacts) and facts.may_have_firmware
            self._listen()
        return self._may_have_firmware

    def install(self, firmware: Image, greet: Callable[[], None]) -> None:
        files = {kind: firmware.contents(kind) for kind in self._facts.file_kinds}
        sizes = {kind: len(contents) for kind, contents in files.items()}
        self.close()
        lease, whole = self._tenancy.lease, b"".join(files.values())
        # In one go, since the worker takes whatever follows for the rest of the files.
        pieces = (whole[at : at + PIECE_BYTES] for at in range(0, len(whole), PIECE_BYTES))
        lease.send(Flash(identity=firmware.identity.hex(), sizes=sizes), *pieces)
        self._tenancy.await_start("flashing", 2 * SECONDS_TO_FLASH)
        self._may_have_firmware = True
        self._listen()
        greet()

    def write(self, data: bytes) -> None:
        assert self._relay
        try:
            with suppress(Silent):  # As a lost request.
                self._relay.write(data)
        except Ended:
            raise _cut(self._relay) from None

    def read(self) -> bytes:
        assert self._relay
        try:
            with suppress(Silent):
                if not self._relay.received:
                    self._relay.wait()
        except Ended:
            raise _cut(self._relay) from None
        data, self._relay.received = bytes(self._relay.received), bytearray()
        return data

    def close(self) -> None:
        relay, self._relay = self._relay, None
        if relay:
            relay.close()

    def _listen(self) -> None:
        self._relay = Relay(self._tenancy.lease, "the worker")
        self._relay.patience = _POLLING_SECONDS


def _cut(relay: Relay) -> StreamEnded:
    return StreamEnded(relay.errors or "the worker closed it.")


def _board(facts: BoardFacts) -> Board:
    port = facts.port and BoardPort.model_construct(
        sources=(), stack=facts.port.stack, vectors=facts.port.vectors
    )
    return Board.model_construct(
        version=1,
        target=facts.target,
        clock_hz=facts.clock_hz,
        flash=facts.flash,
        ram=facts.ram,
        port=port,
    )
