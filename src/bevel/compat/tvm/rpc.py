"""TVM's tracker and its sessions."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from bevel.artifact import Artifact, read_artifact
from bevel.compat.tvm import nd
from bevel.compat.tvm.runtime import Library
from bevel.devices import connect
from bevel.devices.leased.trackers import Tracker, refuse_token_in
from bevel.devices.transports.base import DeviceUrl
from bevel.errors import DeviceDisconnected, InputError
from bevel.report import tables
from bevel.results.farm import FarmStatus, status_tables
from bevel.support.files import as_path

__all__ = ["LocalSession", "RPCSession", "TrackerSession", "connect_tracker"]

_WIDTH = 100

Result = TypeVar("Result")


def connect_tracker(url: str, port: int | str) -> TrackerSession:
    """`url` is a host, with any options of a farm:// URL after a ?."""
    return TrackerSession(url, port)


class TrackerSession:
    def __init__(self, url: str, port: int | str) -> None:
        host, _, self._options = url.partition("?")
        # TVM's scripts often reach a tracker on their own machine by the address that it binds.
        host = {"0.0.0.0": "127.0.0.1"}.get(host, f"[{host}]" if ":" in host else host)
        self._place = f"farm://{host}:{port}"
        address = DeviceUrl(f"{self._place}?{self._options}")
        refuse_token_in(address.url)
        for name in "priority", "lease", "wait":  # They are for `request`.
            address.option(name)
        self._tracker = Tracker.of(address, address.place)
        self.summary()  # As in TVM, a tracker that is not there is an error at once.

    def summary(self) -> dict[str, Any]:
        status = self._status()
        present = [one for one in status["devices"] if one["state"] != "offline"]
        return {
            "server_info": [
                {"key": f"server:{one['key']}", "addr": [one["name"], 0]} for one in present
            ],
            "queue_info": {
                one["key"]: {"free": one["free"], "pending": one["pending"]}
                for one in status["keys"]
            },
        }

    def text_summary(self) -> str:
        return tables.as_text(status_tables(self._status()), _WIDTH)

    def request(
        self,
        key: str,
        priority: int = 1,
        session_timeout: float = 0,
        max_retry: int = 5,
        session_constructor_args: object = None,
    ) -> RPCSession:
        """The tracker itself passes over a device that does not answer, so nothing is retried."""
        if session_constructor_args:
            raise InputError("the worker starts the agent. Leave out session_constructor_args.")
        options = f"priority={priority}&lease={session_timeout}&{self._options}"
        return RPCSession(f"{self._place}/{key}?{options}")

    def request_and_run(
        self,
        key: str,
        func: Callable[[RPCSession], Result],
        priority: int = 1,
        session_timeout: float = 0,
        max_retry: int = 2,
    ) -> Result:
        """It tries again only if the device is lost: a crash or a limit would come again."""
        for _ in range(max_retry - 1):
            session = self.request(key, priority, session_timeout)
            try:
                return func(session)
            except DeviceDisconnected:
                session.close()
        return func(self.request(key, priority, session_timeout))

    def close(self) -> None:
        """No connection is kept between calls, and sessions outlast this object."""

    def _status(self) -> FarmStatus:
        status: FarmStatus = self._tracker.request("GET", "/v1/status")
        return status


class RPCSession:
    """The device is given back on `close`, or when the session and its modules are gone."""

    def __init__(self, url: str) -> None:
        self._device = connect(url)
        self._uploaded: dict[str, Artifact] = {}

    @property
    def target(self) -> str:
        """To compile for."""
        return self._device.target

    def cpu(self, dev_id: int = 0) -> nd.Device:
        return self.device("cpu", dev_id)

    def device(self, dev_type: object, dev_id: int = 0) -> nd.Device:
        nd.device(dev_type, dev_id)
        return nd.Device(self._device)

    def upload(self, data: str | os.PathLike[str], target: str | None = None) -> None:
        """It is read and checked now, and sent when a module is made of it."""
        if isinstance(data, bytes | bytearray):
            raise InputError("upload takes the path of an artifact, and not its bytes.")
        self._uploaded[target or as_path(data).name] = read_artifact(data)

    def load_module(self, path: str) -> Library:
        if not (artifact := self._uploaded.get(path) or self._uploaded.get(Path(path).name)):
            there = ", ".join(self._uploaded) or "nothing"
            raise InputError(f"{path!r} has not been uploaded. This session has {there}.")
        return Library(artifact, self._device)

    def remove(self, path: str) -> None:
        self._uploaded.pop(path, None)

    def close(self) -> None:
        self._device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalSession(RPCSession):
    def __init__(self) -> None:
        super().__init__("local")
