"""A child process as a byte stream: the agent, or the ssh, adb or emulator in front of it."""

from __future__ import annotations

import os
import select
import subprocess
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from bevel.devices.protocol import LARGEST_FRAME, Bytes
from bevel.devices.stream import KEPT_BYTES, Ended, Expired, Silent, Stream, as_text

_CHUNK_BYTES = 65536
_MOST_UNREAD = 4 * LARGEST_FRAME
_SECONDS_TO_SPIN = 100e-6
_SECONDS_TO_EXIT = 0.5
_SECONDS_FOR_LAST_WORDS = 2.0


class Pipe(Stream):
    """The process ends with this object, and with this process, however that ends."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        is_remote: bool = False,
        is_guarded: bool = False,  # For a process that does not end with its input.
        folder: Path | None = None,
        files: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(Path(command[0]).name)
        self._errors = bytearray()
        self.leftover: Path | None = None  # A file to remove on hanging up.
        process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=folder,
            env=environment,
            pass_fds=files,
            # ssh needs the terminal, to ask for a password. An agent is best out of Ctrl-C's reach.
            start_new_session=not is_remote,
        )
        self._processes = [_guard(process.pid), process] if is_remote or is_guarded else [process]
        self._ending = weakref.finalize(self, _end, self._processes)
        self._watch(process)
        _all_pipes.add(self)

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        import fcntl

        assert process.stdin and process.stdout and process.stderr
        self._input, self._output = process.stdin.fileno(), process.stdout.fileno()
        self._error_output = process.stderr.fileno()
        self._events, self._hang_ups = select.poll(), select.poll()
        self._hang_ups.register(self._output, 0)
        for file in self._output, self._error_output:
            self._events.register(file, select.POLLIN)
        for file in self._input, self._output, self._error_output:
            os.set_blocking(file, False)
        with suppress(AttributeError, OSError):  # Only Linux has it, and within a quota.
            fcntl.fcntl(self._input, fcntl.F_SETPIPE_SZ, LARGEST_FRAME)

    @property
    def is_open(self) -> bool:
        return self._ending.alive and not self._hang_ups.poll(0)

    @property
    def is_closed(self) -> bool:
        return not self._ending.alive

    @property
    def descriptors(self) -> tuple[int, int, int]:
        """Of the process's input, output and errors: for an event loop, with `offer` and `take`."""
        return self._input, self._output, self._error_output

    @property
    def status(self) -> int | None:
        return self._processes[-1].returncode

    @property
    def errors(self) -> str:
        return as_text(self._errors)

    def write(self, data: Bytes) -> None:
        while (written := self.offer(data)) < len(data):
            data = memoryview(data)[written:]
            self._events.register(self._input, select.POLLOUT)
            try:
                self.wait()
            finally:
                self._events.unregister(self._input)

    def offer(self, data: Bytes) -> int:
        """Sends as much as goes without waiting, and returns how much that was."""
        try:
            written = os.write(self._input, data)
        except BlockingIOError:
            return 0
        except BrokenPipeError:
            raise Ended from None
        self.bytes_sent += written
        return written

    def take(self) -> bytes:
        """What has come, without waiting."""
        for file, _ in self._events.poll(0):
            self._handle(file)
        data, self.received = bytes(self.received), bytearray()
        return data

    def wait(self) -> None:
        give_up = time.monotonic() + self.patience
        while (now := time.monotonic()) < self.deadline:
            seconds = max(min(give_up - now, self.deadline - now, 3600), 0)
            if sum(self._handle(file) for file, _ in self._events.poll(1000 * seconds)):
                return
            if now > give_up:
                raise Silent
        raise Expired

    def spin(self) -> None:
        give_up = time.monotonic() + _SECONDS_TO_SPIN
        while not (events := self._events.poll(0)) and time.monotonic() < give_up:
            os.sched_yield()
        for file, _ in events:
            self._handle(file)

    def _handle(self, file: int) -> bool:
        """Returns whether the stream has moved."""
        if file == self._input:
            return True
        data = os.read(file, _CHUNK_BYTES)
        if file == self._error_output:
            self._errors = (self._errors + data)[-KEPT_BYTES:]
            if not data:
                self._events.unregister(file)
            return False
        if not data or len(self.received) > _MOST_UNREAD:
            raise Ended
        self.received += data
        return True

    def read_until(self, marker: bytes) -> bytes:
        """Returns the end of what came before it."""
        give_up = time.monotonic() + self.patience
        while (position := self.received.find(marker)) < 0:
            del self.received[:-KEPT_BYTES]
            if time.monotonic() > give_up:
                raise Silent
            self.wait()
        before = bytes(self.received[:position])
        del self.received[: position + len(marker)]
        return before

    def hang_up(self) -> None:
        if not self._ending.alive:
            return
        self.deadline = time.monotonic() + _SECONDS_FOR_LAST_WORDS
        stdin = self._processes[-1].stdin
        assert stdin
        stdin.close()
        self._input = -1
        with suppress(Ended, Expired, Silent):
            while True:
                del self.received[:-LARGEST_FRAME]
                self.wait()
        _end(self._processes, self._errors)
        self._ending.detach()
        if self.leftover:
            self.leftover.unlink(missing_ok=True)

    def interrupt(self) -> None:
        self._processes[-1].terminate()  # The descriptors stay valid for the other thread.

    def close(self) -> None:
        self._ending()


def _guard(process_id: int) -> subprocess.Popen[bytes]:
    """Kills that process when this one dies. adb, for one, does not always end with its input."""
    script = 'read line; kill -KILL "$0"'
    return subprocess.Popen(
        ["/bin/sh", "-c", script, str(process_id)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _end(
    processes: Sequence[subprocess.Popen[bytes]],
    errors: bytearray | None = None,
) -> None:
    *guards, process = processes
    assert process.stdin and process.stdout and process.stderr
    for guard in guards:  # First, while the number that it holds cannot be another process's.
        guard.kill()
        guard.communicate()
    process.stdin.close()
    process.stdout.close()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_EXIT)
    finally:
        process.kill()
        process.wait()
    if errors is not None:
        errors += process.stderr.read(_CHUNK_BYTES) or b""
    process.stderr.close()


def _disown_after_fork() -> None:
    """A child that kept these open would keep the parent's agents alive, and could garble them."""
    for pipe in _all_pipes:
        pipe._ending.detach()
        for process in pipe._processes:
            process.returncode = 0  # It is not this process's to wait for.
            for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
                stream.close()


_all_pipes: weakref.WeakSet[Pipe] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
