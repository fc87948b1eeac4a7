"""Measures a decoder in its two phases: a prompt, and one more token after a context."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bevel.artifact import Manifest
from bevel.artifact.decoder import Decoder, require_context, roles_in, token_count
from bevel.artifact.shapes import Shapes, fixed_axes
from bevel.devices.module import Sample, Schedule
from bevel.errors import InputError
from bevel.results import Decoding, Profile, Timing
from bevel.runtime import arrays
from bevel.runtime.measuring import Measurable
from bevel.runtime.remote import RemoteSession
from bevel.support.progress import Progress
from bevel.support.types import Array

_USUAL_PROMPT, _USUAL_CONTEXT = 128, 256


class Step(NamedTuple):
    feed: dict[str, Array]
    past: int  # The tokens that the cache holds before each run.
    tokens: int  # The new ones of each item.
    batch: int


@dataclass(frozen=True)
class Phases:
    generation: Step
    prompt: Step | None  # None for a model that takes a fixed number of tokens.

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        prompt: int | None,
        context: int | None,
        given: Any = None,
        shapes: Shapes | None = None,
    ) -> Phases | None:
        """None for other models, and for inputs or shapes that come with neither length."""
        roles, is_asked = roles_in(manifest), (prompt, context) != (None, None)
        fixed = fixed_axes({info.name: info.shape for info in manifest.inputs})
        if not (roles and Decoder.of(manifest) and fixed.keys().isdisjoint(roles.masks.items())):
            if is_asked:
                raise InputError(
                    "a prompt and a context are for a decoder, and this model has no tokens with "
                    "a KV cache that can grow. Leave them out, or any shape that fixes the cache."
                )
            return None
        if not is_asked and (given is not None or shapes):
            return None

        def step(tokens: int, past: int) -> Step:
            require_context(manifest, past + tokens)
            feed = arrays.made_up_inputs(manifest, given, shapes, (tokens, past))
            return Step(feed, past, tokens, len(feed[roles.tokens]))

        each, limit = fixed.get((roles.tokens, 1)), manifest.context_limit or 2 * _USUAL_CONTEXT
        if context is None:
            context = max(min(_USUAL_CONTEXT, limit - (each or 1)), 0)
        if each and prompt not in (None, each):
            raise InputError(
                f"{roles.tokens!r} has a fixed length of {each}, so it cannot take a prompt of "
                f"{prompt}. Leave the prompt out, or export the model with that length dynamic."
            )
        if prompt is None and not each:
            prompt = min(_USUAL_PROMPT, limit)
        return cls(
            step(each or 1, token_count(context, 0, "context")),
            None if prompt is None else step(token_count(prompt, 1, "prompt"), 0),
        )


class DecodingMeasurement(Measurable):
    """The token comes first, so that its peak memory is not the prompt's."""

    def __init__(
        self, phases: Phases, session: RemoteSession, schedule: Schedule, progress: Progress
    ) -> None:
        def measurement(step: Step) -> Measurable:
            return session.step_measurement(step.feed, step.past, schedule, progress)

        self._phases, self._token = phases, measurement(phases.generation)
        self._prompt = measurement(phases.prompt) if phases.prompt else None

    def benchmark(self) -> Timing:
        token = self._token.benchmark()
        return self._joined(token, self._prompt.benchmark() if self._prompt else None)

    def samples_by_kernel(self) -> list[Sample]:
        return self._token.samples_by_kernel()

    def profile(self, counters: Sequence[str]) -> Profile:
        token = self._token.profile(counters)
        prompt = self._prompt.profile(counters) if self._prompt else None
        whole = self._joined(token.whole, prompt.whole if prompt else None)
        return replace(token, whole=whole, prompt=prompt)

    def _joined(self, token: Timing, prompt: Timing | None) -> Timing:
        later, first = self._phases.generation, self._phases.prompt
        decoding = Decoding(
            context=later.past,
            generation_tokens_per_second=_rate(later, token),
            prompt=first.tokens if first else None,
            prompt_tokens_per_second=_rate(first, prompt) if first and prompt else None,
            prompt_timing=prompt,
        )
        return replace(token, decoding=decoding)


def _rate(step: Step, timing: Timing) -> float:
    return step.batch * step.tokens / max(timing.median, 1e-9)
