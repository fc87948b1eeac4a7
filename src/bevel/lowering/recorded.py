"""Chooses schedules by tuning records, and keeps count of how that went."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from bevel.artifact.manifest import RecordUse
from bevel.ir.graph import Graph
from bevel.kernels import by_cost
from bevel.kernels.generator import Context
from bevel.kernels.workloads import Offer, Workload, name_of
from bevel.lowering.fitting import lower_to_fit
from bevel.lowering.record_migration import is_old, migrated
from bevel.records import Machine, Record, Records
from bevel.targets import Target


class RecordedChoices:
    def __init__(self, records: Records, graph: Graph, target: Target, threads: int) -> None:
        self._machine = machine = Machine.of(target, threads)
        if any(is_old(one, machine.target) for one in records.entries):
            calls = lower_to_fit(graph, Context(target, graph.dimensions), by_cost).calls
            records = replace(records, entries=migrated(records.entries, calls, machine.target))
        self._records = records
        self._chosen: dict[str, list[Record]] = defaultdict(list)
        self._used, self._outdated = set[str](), set[str]()
        for record in sorted(records.entries, key=self._distance):
            if record.outcome == "chosen" and record.machine.target == machine.target:
                self._chosen[record.workload].append(record)

    def __call__(self, workload: Workload) -> Offer:
        for record in self._chosen.get(workload.key, ()):
            if offer := workload.offers.get(name_of(record.schedule)):
                self._used.add(workload.key)
                return offer
            self._outdated.add(workload.key)
        return workload.default

    def use(self) -> RecordUse:
        records, known = self._records, self._used | self._outdated
        chosen = {
            (one.workload, one.machine.target) for one in records.entries if one.outcome == "chosen"
        }
        return RecordUse(
            used=len(self._used),
            outdated=len(self._outdated - self._used),
            for_other_layers=len(self._chosen.keys() - known),
            for_other_targets=len(chosen) - len(self._chosen),
            torn=records.torn,
            too_new=records.too_new,
        )

    def _distance(self, record: Record) -> tuple[bool, int, int, float]:
        """The same caches first, then the nearest number of threads, the newest, the fastest."""
        ours, theirs = self._machine, record.machine
        return (
            ours.cache_bytes != theirs.cache_bytes,
            abs(ours.threads - theirs.threads),
            -record.version,
            record.relative or 1,
        )
