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
_TOKEN_TYPES = ("token_type_ids", "segment_ids")

Step = tuple[Mapping[str, Any], int]  # Inputs, and how many tokens before them it continues.


class TokenSamples:
    """Makes up the mask, the positions, the token types and the empty cache that a sample lacks."""

    def __init__(self, interface: Interface, decoder: Decoder) -> None:
        self._decoder, self._limit = decoder, interface.index_limits.get(decoder.tokens)
        self.info = next(one for one in interface.inputs if one.name == decoder.tokens)
        self._types = [one for one in interface.inputs if one.name in _TOKEN_TYPES]
        self.are_ids = len(self.info.shape) == 2 and self.info.type in ("int32", "int64")

    def steps(self, given: Any) -> Iterator[Step]:
        """Each row along the last axis is a text. It is cut as the model's sizes require."""
        tokens, (batch, length) = self._checked(given), self.info.shape
        if isinstance(length, int) and tokens.shape[-1] < length:
            raise InputError(f"the model takes {length} tokens, and this has {tokens.shape[-1]}.")
        longest = min(self._decoder.max_context or _LONGEST_PASSAGE, _LONGEST_PASSAGE)
        count, least = (length, length) if isinstance(length, int) else (longest, 1)
        steps_in_passage = max(longest // count, 1) if self._decoder.cache else 1
        rows, batch = tokens.reshape(-1, tokens.shape[-1]), batch if isinstance(batch, int) else 1
        for first in range(0, len(rows), batch):
            group = rows.take(range(first, first + batch), 0, mode="wrap")
            for number, start in enumerate(range(0, group.shape[1] - least + 1, count)):
                past = number % steps_in_passage * count
                yield self._feed(group[:, start : start + count], past), past

    def completed(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """A sample with a cache of its own must have all the rest too."""
        tokens = np.asarray(given.get(self.info.name, ()))
        if tokens.ndim != len(self.info.shape) or given.keys() & self._decoder.cache.values():
            return given
        return self._feed(tokens, 0) | dict(given)

    def _feed(self, tokens: Array, past: int) -> dict[str, Array]:
        types = {one.name: np.zeros(tokens.shape[:2], one.type) for one in self._types}
        return self._decoder.inputs(tokens, past) | self._decoder.empty_cache(len(tokens)) | types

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
        if (
            self._limit
            and (wrong := tokens[(tokens < -self._limit) | (tokens >= self._limit)]).size
        ):
            raise InputError(f"it has the token {wrong[0]}, and the model has {self._limit:,}.")
        return tokens
