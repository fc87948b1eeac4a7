"""Puts into words why a call to a board failed."""

from __future__ import annotations

from dataclasses import dataclass

from bevel.devices.boards.connections import StreamEnded
from bevel.devices.boards.firmware import Firmware
from bevel.devices.boards.wire import Fault, Faulted, Reset, Wire
from bevel.devices.failures import Activity
from bevel.devices.stream import Expired, Silent, as_text
from bevel.errors import DeviceCrashed, DeviceDisconnected, DeviceError, DeviceTimeout

# By their bits in CFSR, with the most telling first.
_ARM_CAUSES = {
    20: "a stack that passed its limit",
    16: "an undefined instruction",
    19: "an instruction for an FPU that is absent or off",
    17: "a jump out of Thumb state",
    18: "a bad return from an exception",
    24: "an unaligned access",
    25: "a division by zero",
    0: "a jump to memory that may not be run",
    1: "an access that the memory protection unit forbids",
    8: "a bus error on fetching an instruction",
    9: "a bus error",
    10: "a bus error on an earlier write",
    4: "a stack in protected memory",
    12: "a bus error on the stack",
}
_ARM_HAS_ADDRESS = 1 << 7 | 1 << 15
_RISCV_CAUSES = {
    0: "a jump to an unaligned address",
    1: "a jump to memory that may not be run",
    2: "an undefined instruction",
    3: "a breakpoint",
    4: "an unaligned read",
    5: "a bus error on reading",
    6: "an unaligned write",
    7: "a bus error on writing",
}
_RISCV_HAS_ADDRESS = (0, 1, 4, 5, 6, 7)


@dataclass(frozen=True)
class Mishap:
    url: str
    wire: Wire
    firmware: Firmware
    cause: Exception
    activity: Activity
    timeout: float

    @property
    def _kernel(self) -> int:
        return self.cause.fault.kernel if isinstance(self.cause, Faulted) else self.wire.kernel

    def as_error(self) -> DeviceError:
        error = self._classify(self.activity.describe(self._kernel))
        error.kernel = self.activity.kernel_name(self._kernel)
        error.nodes = tuple(name for _, name in self.activity.nodes(self._kernel))
        return error

    def _classify(self, when: str) -> DeviceError:
        url, cause = self.url, self.cause
        if isinstance(cause, Faulted):
            return self._crash(cause.fault, when)
        if isinstance(cause, Reset):
            return DeviceCrashed(
                f"{url} was reset {when}. Look for a watchdog that is on, a supply that sags under "
                f"load, or a debugger that holds the reset line.{printed(self.wire)}"
            )
        if isinstance(cause, Expired):
            return DeviceTimeout(
                f"the timeout of {self.activity.timeout:g} s passed on {url} {when}. "
                "Allow more time, or ask for fewer runs."
            )
        if isinstance(cause, Silent):
            return DeviceTimeout(
                f"{url} gave no sound answer for {self.timeout:g} s {when}. The link is cut or too "
                "noisy, the board has frozen or lost power, or one layer takes longer than that. "
                f"Check those, or raise connect's timeout.{printed(self.wire)}"
            )
        if isinstance(cause, StreamEnded):
            return DeviceDisconnected(f"the link to {url} was cut {when}: {cause}")
        return DeviceDisconnected(
            f"{url} sent {cause}, {when}. Something has overwritten the agent's memory: check the "
            "board file's memory map."
        )

    def _crash(self, fault: Fault, when: str) -> DeviceCrashed:
        if fault.has_overflowed:
            error = DeviceCrashed(
                f"the stack of {self.url} overflowed its {self.firmware.stack_bytes:,} bytes "
                f"{when}. If the port's functions need much stack, give that as its stack in the "
                "board file. Otherwise this is a fault in Bevel: please report it."
            )
            error.out_of_memory = True
            return error
        describe = _on_riscv if self.firmware.target.architecture == "riscv32" else _on_arm
        return DeviceCrashed(
            f"{self.url} had a hard fault {when}: {describe(fault)}, with the program counter at "
            f"{fault.program_counter:#010x}. Check that the board file's target and memory map are "
            "the chip's. If they are, this is a fault in Bevel: please report it."
        )


def printed(wire: Wire) -> str:
    """What the board sent that was text. Damaged frames would only confuse."""
    lines = (line for line in wire.noise.splitlines() if line.isascii())
    text = as_text(b"\n".join(line for line in lines if line.decode().isprintable()))
    return f" The board printed:\n{text}" if text else ""


def _on_arm(fault: Fault) -> str:
    if not fault.cause:
        return "the core recorded no cause"
    names = (name for bit, name in _ARM_CAUSES.items() if fault.cause >> bit & 1)
    place = f" at the address {fault.address:#010x}" * bool(fault.cause & _ARM_HAS_ADDRESS)
    return f"{next(names, 'a fault')}{place} (CFSR {fault.cause:#010x})"


def _on_riscv(fault: Fault) -> str:
    place = f" at the address {fault.address:#010x}" * (fault.cause in _RISCV_HAS_ADDRESS)
    return f"{_RISCV_CAUSES.get(fault.cause, 'a trap')}{place} (mcause {fault.cause:#x})"
