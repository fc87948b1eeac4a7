"""What a decoder's inputs are for, by the names that GenAI, optimum and torch give them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bevel.artifact.shapes import Labelled, Place, open_axes

# Schedules are also priced at 16 times less and more, so these cover single tokens and prompts.
_TYPICAL_TOKENS, _TYPICAL_PAST = 16, 240

_TOKENS = re.compile(r"(decoder_|input_)?(input_ids|ids|idx|tokens?|token_ids)|inputs_embeds")
_MASK = re.compile(r"(decoder_)?(attention_|attn_)?mask")
_POSITIONS = re.compile(r"(decoder_)?(position_ids|positions?|cache_position|input_pos)")
PAST = re.compile(r"past|cache")
_OF_ENCODER = re.compile(r"encoder|cross")
_BRANCH = "use_cache_branch"


@dataclass(frozen=True)
class DecoderInputs:
    tokens: str  # Their numbers or their embeddings, along axis 1.
    pasts: dict[str, int]  # The KV cache, with the axis that grows in each.
    masks: dict[str, int]  # With the axis that spans the cache and the new tokens.
    positions: dict[str, int]  # With the axis of the new tokens.
    branch: str | None  # Of a merged decoder: whether there is a cache yet.
    labels: dict[Place, str]  # Of all dynamic axes.

    @classmethod
    def among(
        cls, inputs: Labelled, growing: Mapping[str, int] | None = None, needs_cache: bool = True
    ) -> DecoderInputs | None:
        """None without tokens and a cache. Those `growing` are of it, whatever their names."""

        def named(pattern: re.Pattern[str], *ranks: int) -> dict[str, int]:
            found = (one for one in inputs if pattern.fullmatch(one) and len(inputs[one]) in ranks)
            return {name: len(inputs[name]) - 1 for name in found}

        if (tokens := next(iter(named(_TOKENS, 2, 3)), None)) is None:
            return None
        pasts = {
            name: axis
            for name, shape in inputs.items()
            if PAST.search(name) and not _OF_ENCODER.search(name) and len(shape) > 2
            if (axis := _length_axis(shape, inputs[tokens][0]))
        }
        if [len(inputs[name]) for name in pasts] == [3]:  # Too little for both keys and values.
            pasts = {}
        pasts |= growing or {}
        branch = _BRANCH if _BRANCH in inputs else None
        masks, positions = named(_MASK, 2), named(_POSITIONS, 1, 2, 3)
        return (
            cls(tokens, pasts, masks, positions, branch, open_axes(inputs))
            if pasts or not needs_cache
            else None
        )

    def sizes(self, tokens: int, past: int) -> dict[Place, int]:
        """Of the axes that count tokens, in a run on so many new ones after so many others.

        Other inputs' axes, such as those of token types, follow these by their names.
        """
        sizes = (
            dict.fromkeys(self._new, tokens)
            | dict.fromkeys(self.pasts.items(), past)
            | dict.fromkeys(self.masks.items(), past + tokens)
        )
        by_label = {self.labels.get(place): size for place, size in reversed(sizes.items())}
        return {at: by_label[one] for at, one in self.labels.items() if one in by_label} | sizes

    def counts(
        self, known: Mapping[Place, int], tokens: int = _TYPICAL_TOKENS, past: int = _TYPICAL_PAST
    ) -> tuple[int, int]:
        """The new tokens and the earlier ones, as far as possible by the sizes that are `known`."""
        new, earlier, total = (
            next((known[place] for place in places if place in known), None)
            for places in (self._new, self.pasts.items(), self.masks.items())
        )
        if total is None:
            return tokens if new is None else new, past if earlier is None else earlier
        if new is None:
            new = min(tokens, total) if earlier is None else max(total - earlier, 0)
        return new, max(total - new, 0) if earlier is None else earlier

    @property
    def _new(self) -> list[Place]:
        return [(self.tokens, 1), *self.positions.items()]


def _length_axis(shape: Sequence[int | str], batch: int | str) -> int | None:
    """Exporters may leave the heads or their size open too."""
    labels = {at: size for at, size in enumerate(shape) if at and isinstance(size, str)}
    axes = [at for at, label in labels.items() if label != batch and "batch" not in label.lower()]
    telling = (at for at in axes if re.search("past|seq|len", labels[at]))
    return next(telling, len(shape) - 2 if len(shape) - 2 in axes else next(iter(axes), None))
