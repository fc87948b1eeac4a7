"""What a farm:// URL asks for: one lease at a time, and another on a like device when that ends."""

from __future__ import annotations

import queue
import re

from bevel.devices.base import closed
from bevel.devices.failures import Activity
from bevel.devices.leased.facts import Facts, read_facts
from bevel.devices.leased.lease import Lease, error_for
from bevel.devices.leased.messages import (
    HIGHEST_PRIORITY,
    WORD,
    WORD_RULE,
    Ask,
    Over,
    Start,
    Started,
)
from bevel.devices.leased.trackers import Tracker, refuse_token_in
from bevel.devices.transports.base import DeviceUrl
from bevel.errors import DeviceError, DeviceTimeout
from bevel.support import limits
from bevel.support.progress import progress_bar

_STEPS_TO_START = 4  # Each may take the timeout, as where adb pushes the agent.


class Tenancy:
    def __init__(self, url: str, timeout: float, tracker: Tracker, ask: Ask) -> None:
        self.url, self.timeout, self._tracker, self._ask = url, timeout, tracker, ask
        self.device_name = ""  # Of the one that is held, or was last.
        self._lease: Lease | None = None
        self._is_over = False
        self._first: Facts | None = None  # Of an agent that is started, and nobody uses yet.

    @classmethod
    def of(cls, address: DeviceUrl, timeout: float) -> Tenancy:
        refuse_token_in(address.url)
        place, _, key = address.place.partition("/")
        given = {
            "priority": _priority(address),
            "lease": _seconds(address, "lease"),
            "wait": _seconds(address, "wait"),
        }
        tracker = Tracker.of(address, place)
        if not WORD.fullmatch(key):
            raise address.wrong(f"it should be farm://HOST:PORT/KEY, and a key is {WORD_RULE}")
        chosen = {name: value for name, value in given.items() if value is not None}
        return cls(address.url, timeout, tracker, Ask.model_validate({"key": key, **chosen}))

    def another(self, is_spare: bool) -> Tenancy:
        """Of a like device. A spare one is had at once, or not at all."""
        changes = {"is_spare": True, "wait": 0.0} if is_spare else {}
        return Tenancy(self.url, self.timeout, self._tracker, self._ask.model_copy(update=changes))

    @property
    def lease(self) -> Lease:
        assert self._lease
        return self._lease

    @property
    def is_wanted(self) -> bool:
        return bool(self._lease and self._lease.is_wanted)

    def begin(self) -> Facts:
        """The next `start` gives the same agent."""
        self._first = self.start()
        return self._first

    def start(self) -> Facts:
        """A fresh agent. The end of a lease is reported once, and then another is asked for."""
        if first := self._first:
            self._first = None
            return first
        try:
            return self._start()
        except DeviceError:
            if self._is_over:
                raise closed(self.url) from None
            raise

    def _start(self) -> Facts:
        if error := self.explain(Activity("it was idle")):
            raise error
        if self._lease and self._lease.is_mine:
            self._lease.send(Start())
            return self.await_start("starting the agent", _STEPS_TO_START * self.timeout)
        return self._acquire()

    def await_start(self, doing: str, seconds: float) -> Facts:
        """What comes before it is an earlier agent's."""
        lease = self.lease
        try:
            while not isinstance(item := lease.receive(seconds), Started):
                if isinstance(item, Over):
                    raise self._ended(item, Activity(doing), -1)
            return read_facts(item.facts, self.url)
        except queue.Empty:
            self.close()
            raise DeviceTimeout(
                f"the worker of {self.url} ({self.device_name}) gave no answer in {seconds:g} s "
                f"while {doing}. Check the device, or raise connect's timeout."
            ) from None
        except BaseException:
            self.close()  # Or the answer would be taken for that to the next question.
            raise

    def explain(self, activity: Activity, kernel: int = -1) -> DeviceError | None:
        """If the lease has ended, and that has not been said yet."""
        lease = self._lease
        if not (lease and lease.is_mine and lease.ending):
            return None
        self.close()
        return self._ended(lease.ending, activity, kernel)

    def close(self) -> None:
        if self._lease:
            self._lease.close()

    def end(self) -> None:
        """For good, even if another thread is about to ask for a lease."""
        self._is_over = True
        self.close()

    def _ended(self, ending: Over, activity: Activity, kernel: int) -> DeviceError:
        start = f"the lease of {self.url} ({self.device_name}) ended {activity.describe(kernel)}"
        return error_for(ending, start)

    def _acquire(self) -> Facts:
        self._lease = lease = Lease(self._tracker, self._ask)
        try:
            if self._is_over:
                lease.close()
            with progress_bar(not self._ask.is_spare, delay=0) as progress:
                leased = lease.wait_for_device(self.url, progress)
        except BaseException:
            lease.close()
            raise
        self.device_name, self._ask.kind = leased.device, leased.kind
        return self.await_start("starting the agent", self.timeout)


def _priority(address: DeviceUrl) -> int | None:
    text = address.option("priority")
    if text and not (re.fullmatch("[-+]?[0-9]{1,7}", text) and abs(int(text)) <= HIGHEST_PRIORITY):
        raise address.wrong(f"priority takes a whole number up to a million, not {text!r}")
    return int(text) if text else None


def _seconds(address: DeviceUrl, name: str) -> float | None:
    text = address.option(name)
    if text and not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and float(text) <= limits.SECONDS):
        raise address.wrong(f"{name} takes seconds, from 0 to {limits.SECONDS:,}, not {text!r}")
    return float(text) if text else None
