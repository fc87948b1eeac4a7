"""What every kernel generator offers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol, TypeVar

from bevel.compiler.backends.common.nest import Plan

Schedule = TypeVar("Schedule")

# The metadata of a schedule's field that records leave out while it has its default.
IMPLIED = {"is_implied": True}


class Generator(Protocol[Schedule]):
    def schedules(self) -> Iterable[Schedule]:
        """Frozen records, each of which gives a correct kernel."""

    def all_schedules(self) -> Iterable[Schedule]:
        """For the tuner, with those that the estimate cannot tell apart. They do not depend on the
        threads or the sizes of caches, so a record still applies where those differ."""

    def cost(self, schedule: Schedule) -> float:
        """An estimate, in cycles."""

    def build(self, schedule: Schedule) -> Plan: ...
