"""Spends a budget: it explores, times the best again, and confirms them on the whole model."""

from __future__ import annotations

import functools
import statistics
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from bevel.artifact.tuning_records import VERSION, Machine, Outcome, Record, append_records
from bevel.compiler.backends.common.workloads import Offer, name_of
from bevel.compiler.lowering.record_migration import migrated
from bevel.results import Tuning
from bevel.support.progress import Progress
from bevel.tuning.builds import Choices, TrialBuilder
from bevel.tuning.device_pools import DevicePool, PoolTask
from bevel.tuning.predictor import Predictor
from bevel.tuning.trials import Rejected, Trials

_SMALLEST_SHARE = 0.002  # Of the model's time, for a workload to be tuned at all.
_SHARE_IN_EVERY_ROUND = 0.02  # One with less takes part only now and then.
_LEAST_GAIN = 0.02  # Of a workload's time. Less is as likely to be noise.
_FINALISTS = 3
# Rounds of a race.
_EXPLORING, _FINAL, _CONFIRMING = 3, 7, 15


class Search:
    def __init__(
        self,
        builder: TrialBuilder,
        pool: DevicePool,
        path: Path,
        machine: Machine,
        earlier: Sequence[Record],
    ) -> None:
        self._builder, self._pool, self._path, self._machine = builder, pool, path, machine
        self._shares, self._seconds = pool.first.shares, pool.first.seconds
        self._lock = threading.Lock()  # Over all that is learnt, since devices work side by side.
        self._workloads = {
            key: workload
            for key, workload in builder.workloads.items()
            if self._shares[key] >= _SMALLEST_SHARE and workload.offers
        }
        self._seen: dict[str, list[tuple[str, float]]] = defaultdict(list)
        self._rejected: set[tuple[str, str]] = set()
        self._proposed: dict[str, set[str]] = defaultdict(set)
        self._durations: list[float] = []  # Of the rounds so far.
        self._outcomes: Counter[str] = Counter()
        self._turns = dict.fromkeys(self._workloads, 1.0)
        for record in migrated(earlier, builder.calls, machine.target):
            if record.machine == machine and record.workload in self._workloads:
                self._learn(record)

    def run(self, deadline: float, progress: Progress) -> Tuning:
        if not self._workloads:
            return self._result({}, 1)
        seen = sum(map(len, self._seen.values()))
        predictor = Predictor(self._workloads, seed=seen)
        self._pool.work(self._explorations(predictor, deadline, progress))
        self._pool.work(self._finals(predictor, deadline, progress))
        progress("confirming", 0, 1)
        return self._confirm()

    def _explorations(
        self, predictor: Predictor, deadline: float, progress: Progress
    ) -> Iterator[PoolTask]:
        start = time.monotonic()
        # The finals and the confirmation take as long as about this many rounds each.
        reserved = (_FINALISTS + 1) * 1.5
        while (now := time.monotonic()) + reserved * statistics.fmean(
            self._durations or [0]
        ) < deadline:
            progress("searching, seconds", round(now - start), round(deadline - start))
            with self._lock:
                choices = self._proposals(predictor)
            if not choices:
                return
            yield functools.partial(self._explore, choices)

    def _explore(self, choices: Choices, trials: Trials) -> None:
        start = time.monotonic()
        self._try(trials, choices, _EXPLORING)
        self._durations.append(time.monotonic() - start)

    def _finals(
        self, predictor: Predictor, deadline: float, progress: Progress
    ) -> Iterator[PoolTask]:
        for place, choices in enumerate(self._finalists(predictor)):
            if not place or time.monotonic() < deadline:
                progress("timing the best again", place, _FINALISTS)
                yield functools.partial(self._try, given=choices, rounds=_FINAL)

    def _proposals(self, predictor: Predictor) -> Choices:
        """At most one for each tensor, so that a wrong result has one suspect."""
        untried = {}
        for key, times in predictor.predict(self._seen, explores=True).items():
            done = {name for name, _ in self._seen[key]} | {self._workloads[key].default.name}
            done |= self._proposed[key]
            names = [
                name for name in times if name not in done and (key, name) not in self._rejected
            ]
            if names:
                untried[key] = self._workloads[key].offers[min(names, key=times.__getitem__)]
        most = min(max((self._shares[key] for key in untried), default=1), _SHARE_IN_EVERY_ROUND)
        for key in untried:
            self._turns[key] += min(self._shares[key] / most, 1)
        due = sorted((key for key in untried if self._turns[key] >= 1), key=self._turns.__getitem__)
        chosen = {self._builder.results[key]: key for key in due}.values()
        for key in chosen:
            self._turns[key] -= 1
            self._proposed[key].add(untried[key].name)
        return {key: untried[key] for key in chosen}

    def _finalists(self, predictor: Predictor) -> list[Choices]:
        """By both their own times and the fit, since the luckiest time is seldom the best."""
        places: list[dict[str, Offer]] = [{} for _ in range(_FINALISTS)]
        for key, predicted in predictor.predict(self._seen, explores=False).items():
            scores = {
                name: statistics.fmean([predicted[name], *times])
                for name, times in self._times(key).items()
            }
            for place, name in zip(places, sorted(scores, key=scores.__getitem__), strict=False):
                if scores[name] < 1:
                    place[key] = self._workloads[key].offers[name]
        return [place for place in places if place]

    def _times(self, key: str) -> dict[str, list[float]]:
        times = defaultdict(list)
        for name, relative in self._seen[key]:
            if (key, name) not in self._rejected:
                times[name].append(relative)
        return times

    def _winners(self) -> Choices:
        """A first time only got a candidate into the finals, so it does not count here."""
        winners = {}
        for key, workload in self._workloads.items():
            again = {
                name: statistics.median(times[1:])
                for name, times in self._times(key).items()
                if times[1:]
            }
            if again and min(again.values()) < 1 - _LEAST_GAIN:
                winners[key] = workload.offers[min(again, key=again.__getitem__)]
        return winners

    def _confirm(self) -> Tuning:
        """The whole model has to be faster in two rounds out of three."""
        choices = dict(self._winners())
        results: list[tuple[dict[str, float], list[float]]] = []
        self._pool.work(iter([lambda one: results.append(self._try(one, choices, _CONFIRMING))]))
        ((relatives, wholes),) = results
        if sorted(wholes)[2 * len(wholes) // 3] >= 1:
            return self._result({}, 1)
        self._keep(
            [self._record(key, choices[key], "chosen", one) for key, one in relatives.items()]
        )
        return self._result(relatives, statistics.median(wholes))

    def _try(
        self, trials: Trials, given: Choices, rounds: int
    ) -> tuple[dict[str, float], list[float]]:
        """A candidate that is rejected drops out, and the others are tried without it."""
        choices = dict(given)
        while choices:
            build = self._builder.build(choices)
            try:
                trials.check(build, choices)
                relatives, wholes = trials.race(build, choices, rounds)
                self._seconds = trials.seconds
            except Rejected as rejection:
                self._reject(rejection, choices.pop(rejection.key))
            else:
                self._keep(
                    [
                        self._record(key, choices[key], "measured", one)
                        for key, one in relatives.items()
                    ]
                )
                return relatives, wholes
        return {}, [1.0]

    def _reject(self, rejection: Rejected, offer: Offer) -> None:
        if rejection.outcome:
            self._keep([self._record(rejection.key, offer, rejection.outcome)])
        else:
            self._rejected.add((rejection.key, offer.name))

    def _record(
        self, key: str, offer: Offer, outcome: Outcome, relative: float | None = None
    ) -> Record:
        return Record(
            version=VERSION,
            workload=key,
            machine=self._machine,
            schedule=offer.fields,
            outcome=outcome,
            relative=relative and round(relative, 4),
            about=self._builder.about[key],
        )

    def _keep(self, records: list[Record]) -> None:
        with self._lock:
            append_records(self._path, records)
            for record in records:
                self._learn(record)
                self._outcomes[record.outcome] += 1

    def _learn(self, record: Record) -> None:
        key, name = record.workload, name_of(record.schedule)
        is_repeated = record.outcome == "chosen" and name in self._times(key)
        if name not in self._workloads[key].offers or is_repeated:
            return
        if record.outcome in ("measured", "chosen") and record.relative:
            self._seen[key].append((name, record.relative))
        else:
            self._rejected.add((key, name))

    def _result(self, chosen: dict[str, float], relative: float) -> Tuning:
        counts, seconds = self._outcomes, self._seconds
        return Tuning(
            seconds,
            seconds * relative,
            len(self._workloads),
            len(chosen),
            counts["measured"],
            counts["wrong"],
            counts["crashed"],
            counts["hung"],
            devices=self._pool.device_count,
            notes=tuple(self._pool.notes),
        )
