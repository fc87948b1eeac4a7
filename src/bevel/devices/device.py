"""A device: one agent at a time, started again whenever the last one is lost."""

from __future__ import annotations

import functools
import itertools
import numbers
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from bevel import limits
from bevel.devices import protocol
from bevel.devices.description import DeviceInfo, describe, read_files
from bevel.devices.failures import Activity, Loss, ending_of
from bevel.devices.link import Died, Link, Refused
from bevel.devices.pipe import Ended, Expired, Pipe, Silent, as_text
from bevel.devices.protocol import Damaged, Kind
from bevel.devices.transports import Transport, transport_for
from bevel.errors import DeviceError, DeviceTimeout, InputError
from bevel.report import notebook
from bevel.targets import TargetName, resources

DEFAULT_TIMEOUT = 30.0
_SHORTEST_TIMEOUT = 2  # A busy agent gives a sign of life once a second.
_LOSSES = (Died, Damaged, Ended, Silent, Expired)


def connect(url: str = "local", *, timeout: float = DEFAULT_TIMEOUT) -> Device:
    """Starts an agent on `local`, `ssh://[USER@]HOST[:PORT]`, `adb://[SERIAL]` or `qemu://TARGET`.

    `timeout` is how many seconds the device may stay silent. A busy one does not.
    """
    if not (isinstance(timeout, numbers.Real) and _SHORTEST_TIMEOUT <= timeout <= limits.SECONDS):
        raise InputError(
            f"timeout must be from {_SHORTEST_TIMEOUT} to {limits.SECONDS:,} seconds: {timeout!r}."
        )
    return Device(transport_for(url), float(timeout))


@dataclass
class Agent:
    """A running one, and what it holds."""

    link: Link
    handles: set[int] = field(default_factory=set)
    working_bytes: int = 0  # It keeps the largest block that a run has needed.
    memory_at_start: resources.Memory | None = None


class Device:
    """What `bevel.connect` returns. Calls from several threads take turns."""

    def __init__(self, transport: Transport, timeout: float) -> None:
        if not isinstance(transport, Transport):
            raise InputError("a Device comes from bevel.connect.")
        self._transport, self._timeout = transport, timeout
        self._turn = threading.Lock()
        self._caller: int | None = None  # The thread whose turn it is.
        self._is_closed, self._bytes_sent_before = False, 0
        self._handles = itertools.count()
        self._unwanted: list[int] = []  # Handles to unload.
        self._peaks: dict[int, Sequence[float]] = {}  # The best so far, by the number of threads.
        self._agent: Agent | None = None
        self._start()
        _all_devices.add(self)

    @property
    def url(self) -> str:
        return self._transport.url

    @property
    def target(self) -> str:
        """The best for its CPU."""
        return self._target

    @property
    def info(self) -> DeviceInfo:
        return self._info

    @property
    def bytes_sent(self) -> int:
        """All that has gone to the device since `connect`."""
        agent = self._agent
        return self._bytes_sent_before + (agent.link.pipe.bytes_sent if agent else 0)

    def free_memory(self) -> int | None:
        """The bytes that a model could still take now, or None if the system does not tell."""
        with self._using(Activity("reading its free memory")) as agent:
            memory = self._memory(agent)
        return max(memory.left, 0) if memory else None

    def close(self) -> None:
        """Ends the agent, and with it any call that is under way."""
        self._is_closed = True
        if self._caller and (agent := self._agent):
            agent.link.pipe.interrupt()
        if self._caller != threading.get_ident():  # Or this is a signal's handler, within a call.
            with self._turn:
                self._drop()

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<bevel.Device {self.url}: {self.target}>"

    def _repr_html_(self) -> str:
        return notebook.device(self._record())

    def __reduce__(self) -> NoReturn:
        raise InputError("a Device cannot be pickled. Pass its url, and connect there.")

    def _record(self) -> dict[str, Any]:
        facts = vars(self._info) | {"features": sorted(self._info.features)}
        return {"device": self.url, "target": str(self.target), **facts}

    @contextmanager
    def _using(self, activity: Activity) -> Iterator[Agent]:
        """The agent, for one caller. A call that is cut short for any reason ends it."""
        with self._turn:
            self._require_open()
            agent = self._agent
            if not (agent and agent.link.pipe.is_open and not agent.link.unanswered):
                agent = self._start()
            try:
                self._caller = threading.get_ident()
                if self._unwanted:
                    self._unload_unwanted(agent)
                yield agent
            except _LOSSES as cause:
                self._require_open()
                raise self._explain(agent, cause, activity) from None
            except Refused as refusal:
                raise _unexpected(self.url, refusal, activity) from None
            finally:
                self._caller = None
                if agent.link.unanswered or self._is_closed or not agent.link.pipe.close.alive:
                    self._drop()

    def _release(self, handle: int) -> None:
        """Unloads a module: now if the agent is free, or with the next call. It never fails."""
        self._unwanted.append(handle)
        if not self._turn.acquire(blocking=False):
            return
        try:
            if (agent := self._agent) and agent.link.pipe.is_open:
                self._unload_unwanted(agent)
        except (Refused, *_LOSSES):
            self._drop()
        finally:
            self._turn.release()

    def _memory(self, agent: Agent) -> resources.Memory | None:
        read = functools.partial(read_files, agent.link)
        return resources.memory(read, "the agent's", "on the device")

    def _require_memory(self, agent: Agent, needed: int, purpose: str, freed: int = 0) -> None:
        if needed > resources.ALWAYS_GRANTED and (memory := self._memory(agent)):
            memory = memory._replace(left=memory.left + freed)
            memory.require(needed, f"on {self.url}, {purpose}", "free memory there")

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError(f"the device {self.url} is closed. Connect again.") from None

    def _unload_unwanted(self, agent: Agent) -> None:
        while self._unwanted:
            if (handle := self._unwanted.pop()) in agent.handles:
                agent.handles.remove(handle)
                agent.link.send(Kind.UNLOAD, protocol.pack(handle))
                agent.link.receive(Kind.DONE)
                agent.link.end()
                agent.working_bytes = 0

    def _start(self) -> Agent:
        self._drop()
        transport = self._transport
        try:
            pipe = transport.open(self._timeout)
        except OSError as error:
            raise DeviceError(f"cannot start the agent for {self.url}: {error}.") from error
        pipe.patience, agent = self._timeout, Agent(Link(pipe))
        try:
            platform = transport.start(pipe)
            agent.link.greet()
            self._info = transport.amend(describe(agent.link, platform, transport.is_emulated))
            self._target = TargetName.of(transport.target_for(self._info))
            agent.memory_at_start = self._memory(agent)
        except (Refused, *_LOSSES) as cause:
            agent.link.hang_up()
            if agent.link.death and not agent.link.death.is_dismissed:
                raise self._explain(agent, cause, Activity("starting")) from None
            raise _not_started(transport, pipe, cause) from None
        except BaseException:
            pipe.close()
            raise
        self._agent = agent
        return agent

    def _drop(self) -> None:
        if agent := self._agent:
            self._agent, self._bytes_sent_before = None, self.bytes_sent
            agent.link.pipe.close()

    def _explain(self, agent: Agent, cause: Exception, activity: Activity) -> DeviceError:
        agent.link.hang_up()
        is_remote = self._transport.is_remote
        return Loss(
            self.url, agent.link, cause, activity, agent.memory_at_start, is_remote
        ).as_error()


def _not_started(transport: Transport, pipe: Pipe, cause: Exception) -> DeviceError:
    printed = "\n".join(
        filter(None, (as_text(pipe.received.partition(protocol.SYNC)[0]), pipe.errors))
    )
    end = transport.advice(printed) + f" {pipe.program} printed:\n{printed}" * bool(printed)
    start = f"cannot start the agent on {transport.url}"
    if isinstance(cause, Silent):
        return DeviceTimeout(f"{start}: no answer came in {pipe.patience:g} s. {end}")
    reason = f"it sent {cause}" if isinstance(cause, Damaged) else ending_of(pipe)
    return DeviceError(f"{start}: {reason}. {end}")


def _unexpected(url: str, refusal: Refused, activity: Activity) -> DeviceError:
    return DeviceError(
        f"the agent on {url} refused a request with code {refusal.code}, while {activity.doing}. "
        "This is a fault in Bevel: please report it."
    )


def _after_fork() -> None:
    """The child has no agents, and starts its own."""
    for device in _all_devices:
        device._turn, device._caller = threading.Lock(), None


_all_devices: weakref.WeakSet[Device] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
