"""A language model with a KV cache, as its interface shows it. It needs only NumPy."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bevel.artifact.decoder_inputs import PAST, DecoderInputs
from bevel.artifact.interface import Interface, TensorInfo
from bevel.errors import InputError
from bevel.support import limits
from bevel.support.text import show_shape
from bevel.support.types import Array

# What an exporter adds to the name of a layer's cache, as an input or as an output.
_SIDE_WORDS = {"past", "present", "new", "next", "updated", "in", "out", "input", "output"}


class Decoder:
    """The names of its tensors, the size of its cache, and the inputs of one step."""

    def __init__(self, interface: Interface, roles: DecoderInputs, cache: dict[str, str]) -> None:
        self._roles, self._inputs = roles, {info.name: info for info in interface.inputs}
        self.tokens, self.cache = roles.tokens, cache  # From outputs to inputs.
        others = [info.name for info in interface.outputs if info.name not in cache]
        self.logits = "logits" if "logits" in others else next(iter(others), None)
        self.max_context = interface.context_limit
        self.bytes_per_token = bytes_per_token(interface, roles.pasts)
        self._cache_length: Callable[[], int] = lambda: 0

    @classmethod
    def of(cls, interface: Interface, needs_cache: bool = True) -> Decoder | None:
        """None unless it takes tokens, and gives back each part of its cache."""
        if not (roles := roles_in(interface, needs_cache)):
            return None
        cache = _pairs(interface)
        return cls(interface, roles, cache) if roles.pasts.keys() <= {*cache.values()} else None

    def inputs(self, tokens: Any, past: int | None = None) -> dict[str, Array]:
        """For new `tokens` after `past` others: these, and the mask and positions that suit them.

        `tokens` is a list of numbers, or an array with a row for each item of a batch. By default,
        they follow those in the model's bound cache.
        """
        info = self._inputs[self.tokens]
        try:
            array = np.asarray(tokens)
        except ValueError:
            raise InputError("the rows of tokens must all be of one length.") from None
        array = array[None] if array.ndim == len(info.shape) - 1 else array
        if array.ndim != len(info.shape):
            raise InputError(
                f"the tokens must have the shape {show_shape(info.shape)}, or lack only its first "
                f"axis, but have {show_shape(array.shape)}."
            )
        batch, count = array.shape[:2]
        if not count:
            raise InputError("there are no new tokens. Give at least one.")
        past = self._cache_length() if past is None else token_count(past)
        return {
            self.tokens: array,
            **steering_inputs(self._roles, self._inputs, batch, count, past),
        }

    def empty_cache(self, batch: int = 1) -> dict[str, Array]:
        """The cache's inputs for a first run, where they are not bound."""
        first = self._inputs[self.tokens].shape[0]

        def empty(info: TensorInfo) -> Array:
            sizes = (batch if one == first and isinstance(one, str) else one for one in info.shape)
            return np.zeros([0 if isinstance(one, str) else one for one in sizes], info.type)

        return {name: empty(self._inputs[name]) for name in self.cache.values()}

    def _following(self, cache_length: Callable[[], int]) -> Decoder:
        self._cache_length = cache_length
        return self

    def _completed(self, given: dict[str, Array]) -> dict[str, Array]:
        """With what follows from the tokens, and from any cache that comes with them."""
        if self.tokens not in given:
            return given
        pasts = ((given[one], at) for one, at in self._roles.pasts.items() if one in given)
        past = next((one.shape[at] for one, at in pasts if one.ndim > at), None)
        step = self.inputs(given[self.tokens], past or 0)
        cache = self.empty_cache(len(step[self.tokens])) if past is None else {}
        return cache | step | given | {self.tokens: step[self.tokens]}

    def __repr__(self) -> str:
        return f"<bevel.Decoder: {self.tokens!r} -> {self.logits!r}, {len(self.cache)} cached>"

    def _json_fields(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def roles_in(interface: Interface, needs_cache: bool = True) -> DecoderInputs | None:
    growing = growing_axes(interface)
    steady = _steady_inputs(interface) - growing.keys()
    shapes = {info.name: info.shape for info in interface.inputs if info.name not in steady}
    roles, axes = DecoderInputs.among(shapes, growing, needs_cache), interface.open_axes
    if not (roles and roles.pasts and (roles.tokens, 1) in axes):
        return roles
    # A mask that has to be as long as the new tokens does not span the cache.
    masks = (one for one in roles.masks.items() if axes.get(one) != axes[roles.tokens, 1])
    return replace(roles, masks=dict(masks))


def growing_axes(interface: Interface) -> dict[str, int]:
    """Of the caches that runs append to, by input. Others keep a length that the caller chose."""
    pasts, presents = (
        {one.name: one for one in side} for side in (interface.inputs, interface.outputs)
    )
    return {
        one.input: one.axis
        for one in interface.caches
        if one.axis is not None
        and isinstance(length := pasts[one.input].shape[one.axis], str)
        and presents[one.output].shape[one.axis] != length
    }


def bytes_per_token(interface: Interface, axes: Mapping[str, int]) -> int:
    """In the inputs that grow along these, for the typical batch."""
    sizes = interface.typical_sizes | dict.fromkeys(axes.items(), 1)
    return sum(
        np.dtype(info.type).itemsize
        * math.prod(int(sizes.get((info.name, at), one)) for at, one in enumerate(info.shape))
        for info in interface.inputs
        if info.name in axes
    )


def require_context(interface: Interface, tokens: int) -> None:
    if (limit := interface.context_limit) and tokens > limit:
        raise InputError(f"a context of {tokens} tokens is past the model's limit of {limit}.")


def steering_inputs(
    roles: DecoderInputs, infos: dict[str, TensorInfo], batch: int, tokens: int, past: int
) -> dict[str, Array]:
    """Those that follow from the numbers of tokens, where no item is padded."""
    span = batch, past + tokens
    feed: dict[str, Array] = {name: np.ones(span, infos[name].type) for name in roles.masks}
    for info in map(infos.__getitem__, roles.positions):
        rows = [batch if isinstance(size, str) else size for size in info.shape[:-1]]
        feed[info.name] = positions = np.empty((*rows, tokens), info.type)
        positions[...] = np.arange(past, past + tokens)
    if roles.branch:
        shape = [1 if isinstance(size, str) else size for size in infos[roles.branch].shape]
        feed[roles.branch] = np.full(shape, past > 0, infos[roles.branch].type)
    return feed


def token_count(given: Any, least: int = 0, name: str = "a number of tokens") -> int:
    try:
        count = operator.index(given)
    except TypeError:
        count = -1
    if not least <= count <= limits.OPEN_DIMENSION:
        raise InputError(
            f"{name} must be a whole number from {least} to {limits.OPEN_DIMENSION:,}: {given!r}."
        )
    return count


def _pairs(interface: Interface) -> dict[str, str]:
    """Those that the compiler has seen grow, and those whose names correspond."""
    pasts = {_stem(one.name): one.name for one in interface.inputs if PAST.search(one.name)}
    seen = {one.output: one.input for one in interface.caches}
    named = {
        one.name: past
        for one in interface.outputs
        if (past := pasts.get(_stem(one.name))) and past not in seen.values()
    }
    return named | seen


def _steady_inputs(interface: Interface) -> set[str]:
    """Those that come back in their own shape, as a recurrent layer's do, or change in place."""
    inputs, outputs = (
        {one.name: one.shape for one in side} for side in (interface.inputs, interface.outputs)
    )
    pairs = _pairs(interface).items()
    recurrent = {past for present, past in pairs if outputs[present] == inputs[past]}
    return recurrent | {one.input for one in interface.caches}


def _stem(name: str) -> tuple[str, ...]:
    """The same for `past_key_values.0.key` and `present.0.key`."""
    words = re.findall(r"[a-z]+|\d+", re.sub("key_values?(?=[._]|$)", "", name.lower()))
    return tuple(word for word in words if word not in _SIDE_WORDS)
