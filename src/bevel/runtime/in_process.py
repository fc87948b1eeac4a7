"""A model in this process: an adapter of the C runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from bevel.artifact.interface import Interface
from bevel.artifact.memory import allocate, empty
from bevel.errors import OutOfMemoryError
from bevel.runtime import arrays
from bevel.runtime.binding import Binding
from bevel.runtime.native import NativeModel, NativePool, NativeSession, error_for
from bevel.runtime.session import Session, closed, fresh_seed
from bevel.support.machine import require_memory
from bevel.support.types import Array

_Place = Callable[[str, tuple[int, ...]], Array | None]


class InProcessSession(Session):
    """A run takes one of C's sessions, which all share a pool. It is kept for the next."""

    def __init__(self, model: NativeModel, interface: Interface, threads: int) -> None:
        self._idle: list[NativeSession] = []  # Its pop and append are atomic, so it needs no lock.
        self._own: NativeSession | None = None  # The only one, where runs leave something behind.
        super().__init__(interface, threads)
        self._open: tuple[NativeModel, NativePool] | None = (
            model,
            NativePool(model.library, threads),
        )
        self._run = model.library.run
        self._outputs = {info.name: info for info in interface.outputs}
        if interface.state_bytes:
            self._own = self._new_session()

    def run(self, inputs: Any, out: Any) -> dict[str, Array]:
        if self._own:
            with self._turn:
                if self._own:
                    return self._run_in([self._own], inputs, out, self._binding)
        return self._run_in(self._idle, inputs, out, None)

    def _run_in(
        self, idle: list[NativeSession], inputs: Any, out: Any, binding: Binding | None
    ) -> dict[str, Array]:
        try:
            session = idle.pop()
        except IndexError:
            session = self._new_session()
        try:
            # A small model runs in microseconds, so inputs that are just right go straight to C.
            results = self._run(session.address, self, inputs, None, None) if out is None else None
            if results is None:
                given, place = self._prepared(inputs, out, binding)
                results = self._run(session.address, self, given, place, True)
            return results  # type: ignore[no-any-return]
        finally:
            if idle is self._idle:
                idle.append(session)
            if not self._open:
                idle.clear()
            del session  # A traceback keeps this frame, and a notebook keeps its last traceback.

    def _prepared(
        self, inputs: Any, out: Any, binding: Binding | None
    ) -> tuple[dict[str, Array], _Place | None]:
        interface, elsewhere = self.interface, dict[str, None]()
        if binding:
            inputs, out = binding.named(inputs, out)
            elsewhere = {
                one.name: None for one in binding.inputs.values() if one.name not in inputs
            }
        dense, _ = arrays.prepare_inputs(interface, inputs, elsewhere)
        names = (info.name for info in interface.inputs if info.name not in elsewhere)
        given = dict(zip(names, dense, strict=True))
        if out is None:
            return given, None
        return given, self._placer(arrays.by_name(out, interface.outputs, "output"), dense)

    def _placer(self, reused: Mapping[str, Any], others: list[Array]) -> _Place:
        def place(name: str, shape: tuple[int, ...]) -> Array | None:
            info, form = self._outputs[name], self.interface.output_forms.get(name)
            if name not in reused:
                return None if -1 in shape else self.empty(shape, info.type)
            others.append(arrays.check_output(reused[name], info, shape, others, form))
            return others[-1]

        return place

    def _new_session(self) -> NativeSession:
        loaded = self._open
        if loaded is None:
            raise closed()
        session = NativeSession(*loaded, self.interface, self)
        session.seed(fresh_seed())
        return session

    def release_memory(self) -> None:
        """All but the state and the bound values."""
        self._idle.clear()
        with self._turn:
            if session := self._own:
                session.trim()

    def close(self) -> None:
        self._open = self._own = None
        self._idle.clear()

    def _rebind(self, binding: Binding | None) -> None:
        session = self._own or self._new_session()
        for position in range(len(self._outputs)):
            session.bind(position, -1)
        session.reserve(0)
        for position, name in enumerate(self._outputs):
            if binding and name in binding.inputs:
                session.bind(position, self.interface.inputs.index(binding.inputs[name]))
        self._own = session if binding or self.interface.state_bytes else None
        self._idle.clear()

    def _clear(self) -> None:
        if session := self._own:
            session.reset()

    def _seed(self, seed: int) -> None:
        if session := self._own:
            session.seed(seed)

    def _cache_length(self) -> int:
        return self._bound_session().context_length()

    def _reserve(self, tokens: int, needed: int, purpose: str) -> None:
        require_memory(needed, purpose)
        self._bound_session().reserve(tokens)

    def _truncate(self, tokens: int) -> None:
        self._bound_session().truncate(tokens)

    def _bound_session(self) -> NativeSession:
        if session := self._own:
            return session
        raise closed()

    # C calls the rest.

    def allocate(self, size: int, is_running: bool, has_spares: bool) -> Array | None:
        try:
            if is_running:
                return empty((size,), "uint8", "a tensor whose size grows or depends on data")
            self._idle.clear()  # Their memory may be needed.
            return allocate(size, "running the model on these inputs")
        except OutOfMemoryError:
            if has_spares:
                return None
            raise

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return empty(shape, dtype, "an output")

    def view(self, shape: tuple[int, ...], dtype: Any, block: Array, offset: int) -> Array:
        return np.ndarray(shape, dtype, block, offset)

    def fail(self, status: int, text: bytes) -> NoReturn:
        raise error_for(status, text)
