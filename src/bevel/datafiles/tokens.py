"""Samples for a language model, from token ids alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bevel.artifact.decoder import Decoder
from bevel.artifact.interface import Interface
from bevel.errors import InputError
from bevel.support.types import Array

_LONGEST_PASSAGE = 2048  # Attention's time grows with the square.


class TokenSamples:
    """Makes up the mask, the positions and the empty cache that a sample lacks."""

    def __init__(self, interface: Interface, decoder: Decoder) -> None:
        self._decoder, self._limit = decoder, interface.index_limits.get(decoder.tokens)
        self.info = next(one for one in interface.inputs if one.name == decoder.tokens)

    def passages(self, given: Any) -> Iterator[dict[str, Array]]:
        """Each row along the last axis is a text, and a long one is cut."""
        tokens, length = self._checked(given), self.info.shape[1]
        if length == 1 and self._decoder.cache:
            raise InputError(
                "the model takes one token at a time, so token ids alone would give it no context. "
                "Export it with an open number of tokens, or give its cache in each sample."
            )
        if isinstance(length, int) and tokens.shape[-1] < length:
            raise InputError(f"the model takes {length} tokens, and this has {tokens.shape[-1]}.")
        longest = min(self._decoder.max_context or _LONGEST_PASSAGE, _LONGEST_PASSAGE)
        step, least = (length, length) if isinstance(length, int) else (longest, 1)
        batch = size if isinstance(size := self.info.shape[0], int) else 1
        rows = tokens.reshape(-1, tokens.shape[-1])
        for first in range(0, len(rows), batch):
            group = rows.take(range(first, first + batch), 0, mode="wrap")
            for start in range(0, group.shape[1] - least + 1, step):
                yield {self.info.name: group[:, start : start + step]}

    def completed(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        tokens = np.asarray(given.get(self.info.name, ()))
        if tokens.ndim != len(self.info.shape):
            return given
        made_up = self._decoder.inputs(tokens) | self._decoder.empty_cache(len(tokens))
        # With a cache of the user's, they would have to say how long it is.
        return made_up | dict(given) if given.keys().isdisjoint(self._decoder.cache.values()) else given

    def _checked(self, given: Any) -> Array:
        try:
            tokens = np.asarray(given)
        except ValueError:
            raise InputError("its rows differ in length. Give each as a sample.") from None
        if tokens.dtype.kind not in "iu" or not tokens.ndim or not tokens.size:
            raise InputError(
                f"a sample for {self.info.name!r} is a list or an array of token ids, and this is "
                f"{tokens.dtype}{list(tokens.shape)}."
            )
        if self._limit and (wrong := tokens[(tokens < 0) | (tokens >= self._limit)]).size:
            raise InputError(f"it has the token {wrong[0]}, and the model has {self._limit:,}.")
        return tokens
