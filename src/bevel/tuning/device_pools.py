"""The devices that a search times on: one, or all of a farm's that are free and alike.

Each candidate is timed beside the default on its own device, so no two devices are ever compared.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from bevel.devices import Device
from bevel.devices.leased.devices import LeasedDevice
from bevel.devices.leased.leasing import lease_another
from bevel.errors import DeviceError
from bevel.tuning.trials import Trials

PoolTask = Callable[[Trials], object]

_SECONDS_BETWEEN_LEASES = 2.0
_SECONDS_BETWEEN_STOPS = 0.05
_MOST_DEVICES = 64
_MOST_LOSSES_IN_A_ROW = 3  # Beyond one for each device: then it is not the devices that fail.


class DevicePool:
    def __init__(self, device: Device, begin: Callable[[Device], Trials]) -> None:
        self.first = begin(device)
        self.device_count = 1  # The most at one time.
        self.notes: list[str] = []

    def work(self, jobs: Iterator[PoolTask]) -> None:
        for job in jobs:
            job(self.first)

    def close(self) -> None:
        self.first.close()


class FarmPool(DevicePool):
    """A thread for each device. The job of one that vanishes goes to another."""

    def __init__(self, device: LeasedDevice, begin: Callable[[Device], Trials]) -> None:
        super().__init__(device, begin)
        self._given, self._begin = device, begin
        self._trials: dict[LeasedDevice, Trials | None] = {device: self.first}
        self._lock = threading.Lock()
        self._jobs: Iterator[PoolTask] = iter(())
        self._returned: list[PoolTask] = []
        self._is_spent = False  # Whether all jobs have been handed out.
        self._losses = 0
        self._endings = queue.SimpleQueue[tuple[LeasedDevice, BaseException | None]]()
        self._busy: set[LeasedDevice] = set()

    def work(self, jobs: Iterator[PoolTask]) -> None:
        self._jobs, self._is_spent = jobs, False
        while self._busy or self._has_work():
            if self._has_work():
                self._lease_more()
                for device in self._trials.keys() - self._busy:
                    self._busy.add(device)
                    threading.Thread(target=self._run, args=[device], daemon=True).start()
            with suppress(queue.Empty):
                self._settle(*self._endings.get(timeout=_SECONDS_BETWEEN_LEASES))

    def close(self) -> None:
        with self._lock:
            self._jobs, self._returned = iter(()), []
        while self._busy:  # Again and again, since a thread's next call would lease anew.
            for device in self._busy:
                device._tenancy.close()
            with suppress(queue.Empty):
                self._busy.remove(self._endings.get(timeout=_SECONDS_BETWEEN_STOPS)[0])
        for device in list(self._trials):
            self._release(device)

    def _has_work(self) -> bool:
        return bool(self._returned) or not self._is_spent

    def _lease_more(self) -> None:
        """The last device is waited for as any is, and its failure to come ends the search."""
        if not self._trials:
            self._trials[lease_another(self._given, is_spare=False)] = None
        while len(self._trials) < _MOST_DEVICES:
            try:
                self._trials[lease_another(self._given, is_spare=True)] = None
            except DeviceError:
                break
        self.device_count = max(self.device_count, len(self._trials))

    def _run(self, device: LeasedDevice) -> None:
        job = None
        try:
            trials = self._trials[device] = self._trials[device] or self._begin(device)
            while not device._tenancy.is_wanted and (job := self._next_job()):
                job(trials)
                job, self._losses = None, 0
        except BaseException as error:
            with self._lock:
                self._returned += [job] if job else []
            self._endings.put((device, error))
        else:
            self._endings.put((device, None))

    def _next_job(self) -> PoolTask | None:
        with self._lock:
            job = self._returned.pop() if self._returned else next(self._jobs, None)
            self._is_spent |= job is None
            return job

    def _settle(self, device: LeasedDevice, error: BaseException | None) -> None:
        self._busy.remove(device)
        if error:
            self._losses += 1
            is_hopeless = self._losses >= self.device_count + _MOST_LOSSES_IN_A_ROW
            if is_hopeless or not isinstance(error, DeviceError):
                raise error
            self.notes.append(f"Went on without {device._tenancy.device_name}: {error}")
            device._tenancy.close()
        if error or device._tenancy.is_wanted:
            self._release(device)

    def _release(self, device: LeasedDevice) -> None:
        if trials := self._trials.pop(device):
            trials.close()
        if device is not self._given:
            device.close()
