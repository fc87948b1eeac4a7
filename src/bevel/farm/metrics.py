"""A tracker's figures, for Prometheus."""

from __future__ import annotations

from collections import Counter as Tally

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import generate_latest

from bevel.farm.state import STATES
from bevel.results.farm import FarmStatus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.1, 1, 10, 60, 600, 3600)


class Metrics:
    def __init__(self) -> None:
        self._registry = kept = CollectorRegistry()
        ProcessCollector(registry=kept)
        self._devices = Gauge("bevel_devices", "Devices.", ["key", "state"], registry=kept)
        self._waiting = Gauge("bevel_waiting", "Clients in a queue.", ["key"], registry=kept)
        self._leases = Counter("bevel_leases", "Ended leases.", ["key", "reason"], registry=kept)
        self._failures = Counter("bevel_failures", "Failures.", ["reason"], registry=kept)
        self._waits, self._holds = (
            Histogram(f"bevel_{name}_seconds", about, ["key"], buckets=_SECONDS, registry=kept)
            for name, about in (("wait", "Time until a lease."), ("lease", "Time in a lease."))
        )
        relayed = Counter("bevel_relayed_bytes", "Bytes passed on.", ["to"], registry=kept)
        self.to_devices, self.to_clients = relayed.labels("device"), relayed.labels("client")

    def began(self, key: str, waited: float) -> None:
        self._waits.labels(key).observe(waited)

    def ended(self, key: str, reason: str, held: float) -> None:
        self._leases.labels(key, reason).inc()
        self._holds.labels(key).observe(held)

    def failed(self, reason: str) -> None:
        self._failures.labels(reason).inc()

    def render(self, status: FarmStatus) -> bytes:
        counts = Tally((device["key"], device["state"]) for device in status["devices"])
        self._devices.clear()
        self._waiting.clear()
        for row in status["keys"]:
            self._waiting.labels(row["key"]).set(row["pending"])
            for state in STATES:
                self._devices.labels(row["key"], state).set(counts[row["key"], state])
        return generate_latest(self._registry)
