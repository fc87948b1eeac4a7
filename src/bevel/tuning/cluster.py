"""Has a Dask cluster compile the C of candidates. Its workers need this version of Bevel."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bevel.errors import BevelError, CompileError, InputError
from bevel.support.text import how_to_install
from bevel.toolchain.build import Compilers, Unit, compile_unit, toolchain_identity

_SECONDS_TO_CONNECT = 15
_SECONDS_BETWEEN_LOOKS = 10
_ADVICE = "Check the cluster, or leave --cluster out."


@contextmanager
def cluster_at(address: str) -> Iterator[Compilers]:
    try:
        import distributed
    except ImportError:
        raise InputError(f"a cluster takes Dask. {how_to_install('cluster')}") from None
    if not (isinstance(address, str) and address.strip()):  # Or Dask would start one of its own.
        raise InputError(f"a cluster is an address such as tcp://HOST:8786, not {address!r}.")
    try:
        client = distributed.Client(
            address.strip(), timeout=_SECONDS_TO_CONNECT, set_as_default=False
        )
    except (OSError, ValueError) as error:
        raise CompileError(f"cannot reach the cluster at {address}: {error}. {_ADVICE}") from None
    with client:
        _require_bevel(client, address)
        threads = sum(client.nthreads().values())
        yield Compilers(functools.partial(_compile_there, client, address), threads)


def _require_bevel(client: Any, address: str) -> None:
    try:
        client.wait_for_workers(1, timeout=_SECONDS_TO_CONNECT)
    except TimeoutError:
        raise CompileError(f"the cluster at {address} has no workers. {_ADVICE}") from None
    try:
        identities = set(client.run(toolchain_identity).values())
    except Exception:  # Whatever importing Bevel there raised.
        identities = set()
    if identities != {toolchain_identity()}:
        raise CompileError(
            f"a worker of the cluster at {address} lacks this version of Bevel. Install it on the "
            "scheduler and on every worker."
        )


def _compile_there(client: Any, address: str, unit: Unit, flags: Sequence[str]) -> bytes:
    try:
        future = client.submit(compile_unit, unit, flags, pure=False)
        while True:
            try:
                code: bytes = future.result(_SECONDS_BETWEEN_LOOKS)
                return code
            except TimeoutError:
                _require_bevel(client, address)  # With no worker left, Dask would wait for ever.
    except BevelError:
        raise
    except Exception as error:
        raise CompileError(f"the cluster at {address} failed: {error!r}. {_ADVICE}") from None
