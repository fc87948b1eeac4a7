"""Real workers and real leases, around devices that are only a few lines of Python.

python -m tests.support.simulated workers ADDRESS FOLDER FIRST COUNT
python -m tests.support.simulated clients ADDRESS FOLDER SEED COUNT
python -m tests.support.simulated sink ADDRESS BYTES_A_SECOND
"""

import asyncio
import json
import os
import random
import struct
import sys
import threading
import time
from pathlib import Path

import bevel
from bevel.devices.leased.lease import Lease
from bevel.devices.leased.messages import Ask, Over, Ready, Stopped
from bevel.devices.leased.trackers import Tracker
from bevel.farm.service import run_until_stopped
from bevel.farm.sources import DeviceSource
from bevel.farm.worker import Worker
from bevel.support.progress import silent

KEYS = ("phone", "board", "pi", "rare")
_ANSWER = struct.Struct("<qq8s")


def key_of(number):
    """One key has so few devices that its clients queue."""
    return "rare" if number % 50 == 0 else KEYS[number % 3]


class Simulated(DeviceSource):
    def __init__(self):
        self.answers = asyncio.Queue()

    async def start(self):
        return Ready(target="simulated", kind="simulated")

    def facts(self):
        return {}

    async def check(self):
        pass

    async def read(self):
        return await self.answers.get()

    async def stop(self):
        self.answers = asyncio.Queue()
        return b"", Stopped()


class Counting(Simulated):
    """It answers with the number of requests that its agent has had, and that the device has.

    The second is the length of a file, so it counts those that come through any other worker too.
    """

    def __init__(self, path):
        super().__init__()
        self._file, self._requests = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_APPEND), 0

    async def write(self, data):
        self._requests += 1
        os.write(self._file, b".")
        self.answers.put_nowait(_ANSWER.pack(self._requests, os.fstat(self._file).st_size, data))

    async def stop(self):
        self._requests = 0
        return await super().stop()


class Sink(Simulated):
    """It takes bytes slowly, and answers b"?" with how many it has had."""

    def __init__(self, rate):
        super().__init__()
        self._rate, self._count = rate, 0

    async def write(self, data):
        if data == b"?":
            self.answers.put_nowait(str(self._count).encode())
        self._count += len(data)
        await asyncio.sleep(len(data) / self._rate)


def answer(lease):
    """The next bytes, or the lease's end."""
    while not isinstance(item := lease.receive(60), bytes | Over):
        pass
    return item


def upload(tracker, megabytes, after_each=lambda: None):
    """To the sink. Returns how many bytes it has had."""
    lease, piece = Lease(tracker, Ask(key="sink")), bytes(10**6)
    lease.wait_for_device("the sink", silent)
    for _ in range(megabytes):
        lease.send(piece)
        while lease.is_sending:
            lease.receive(60)
        after_each()
    lease.send(b"?")
    count = int(answer(lease))
    lease.close()
    return count


def _one_lease(tracker, generator):
    """Returns its outcome: "served", a "fault" of the farm's, or the error that it was given."""
    ask = Ask(key=generator.choice(KEYS), priority=generator.randrange(3), lease=30, wait=120)
    lease, counts = Lease(tracker, ask), []
    try:
        lease.wait_for_device(ask.key, silent)
        for _ in range(3):
            lease.send(question := generator.randbytes(8))
            if isinstance(reply := answer(lease), Over):
                return reply.reason, reply.text
            own, overall, echo = _ANSWER.unpack(reply)
            counts.append(overall)
            if (own, overall, echo) != (len(counts), counts[0] + len(counts) - 1, question):
                return "fault", f"shared: {own=} {counts=} {echo=} {question=}"
            time.sleep(generator.uniform(0, 0.01))
        return "served", ""
    except bevel.DeviceError as error:
        time.sleep(0.2)
        return type(error).__name__, str(error)
    except Exception as error:
        return "fault", repr(error)
    finally:
        lease.close()


def _client(tracker, folder, generator):
    log = os.open(folder / "outcomes", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
    while not (folder / "enough").exists():
        os.write(log, json.dumps(_one_lease(tracker, generator)).encode() + b"\n")


def main(role, address, *arguments):
    tracker = Tracker.at(address)
    if role == "sink":
        run_until_stopped(Worker(tracker, "sink", "sink", Sink(float(arguments[0]))).run())
        return
    folder, first, count = Path(arguments[0]), *map(int, arguments[1:])
    numbers = range(first, first + count)
    if role == "workers":
        workers = [
            Worker(tracker, key_of(at), f"device{at}", Counting(folder / f"device{at}"))
            for at in numbers
        ]
        run_until_stopped(*(worker.run() for worker in workers))
        return
    for number in numbers:
        threading.Thread(target=_client, args=(tracker, folder, random.Random(number))).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
