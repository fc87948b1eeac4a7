"""A loaded module with its state, wherever it runs."""

from __future__ import annotations

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from bevel.artifact.decoder import bytes_per_token, growing_axes, require_context, token_count
from bevel.artifact.interface import Interface
from bevel.errors import InputError
from bevel.runtime.binding import Binding
from bevel.support.system import system
from bevel.support.types import Array

SEED_BYTES = 8  # At the start of a module's state.


class Session(ABC):
    """Several threads may run it at once. With state or a binding, they take turns."""

    def __init__(self, interface: Interface, threads: int) -> None:
        self.interface, self.threads = interface, threads
        self._binding: Binding | None = None
        self._turn = threading.Lock()
        _all_sessions.add(self)

    @abstractmethod
    def run(self, inputs: Any, out: Any) -> dict[str, Array]: ...

    def bind(self, pairs: Mapping[str, str]) -> None:
        binding = Binding(self.interface, pairs) if pairs else None
        with self._turn:
            self._rebind(binding)
            self._binding = binding

    def reset(self, seed: int | None = None) -> None:
        """Without a `seed`, random numbers run on."""
        with self._turn:
            self._clear()
            if seed is not None:
                self._seed(seed)

    @property
    def cache_length(self) -> int:
        with self._turn:
            return self._cache_length() if self._binding and self._binding.growing else 0

    def reserve(self, tokens: int) -> None:
        require_context(self.interface, tokens := token_count(tokens))
        with self._turn:
            each = bytes_per_token(self.interface, self._growing("reserve"))
            more = each * (tokens - self._cache_length())
            self._reserve(tokens, more, f"the KV cache for a context of {tokens} tokens")

    def truncate(self, tokens: int) -> None:
        tokens = token_count(tokens)
        with self._turn:
            self._growing("truncate")
            if tokens > (length := self._cache_length()):
                raise InputError(
                    f"the KV cache holds {length} tokens, so it cannot be cut back to {tokens}."
                )
            self._truncate(tokens)

    def _growing(self, action: str) -> dict[str, int]:
        if self._binding and self._binding.growing:
            return self._binding.growing
        if growing_axes(self.interface):
            raise InputError(f"{action} is for a bound KV cache. Call bind first.")
        raise InputError(
            f"{action} is for a KV cache that grows in place, and this model has none. To go "
            "back, call reset and give it the tokens again, or pass the bound inputs yourself."
        )

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _rebind(self, binding: Binding | None) -> None: ...

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _seed(self, seed: int) -> None: ...

    # Only where a cache can grow. On a board all shapes are fixed.

    def _cache_length(self) -> int:
        raise NotImplementedError

    def _reserve(self, tokens: int, needed: int, purpose: str) -> None:
        """Unless the `needed` bytes are not free."""
        raise NotImplementedError

    def _truncate(self, tokens: int) -> None:
        raise NotImplementedError


def closed() -> InputError:
    return InputError("the model is closed. Load it again.")


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(SEED_BYTES))


def _after_fork() -> None:
    """A thread that held a lock is gone now, and no two processes should draw the same numbers."""
    for session in _all_sessions:
        session._turn = threading.Lock()
        session._seed(fresh_seed())


_all_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
system.at_fork(after_in_child=_after_fork)
