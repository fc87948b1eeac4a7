"""What a model can do with only NumPy: the small wheel's `Model`, and the base of Bevel's."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from bevel.artifact.aliases import Outputs, names_by_alias
from bevel.artifact.decoder import Decoder
from bevel.artifact.interface import TensorInfo
from bevel.errors import InputError
from bevel.runtime import arrays, presentation
from bevel.runtime.session import Session
from bevel.support.types import Array


class RunnableModel:
    """What `load` returns. Several threads may run it at once, unless it has state."""

    def __init__(self, session: Session) -> None:
        if not isinstance(session, Session):
            raise InputError("a Model comes from bevel.load.")
        self._session, self._interface = session, (interface := session.interface)
        self._output_names = names_by_alias(interface.outputs)
        self._is_plain = not (interface.input_forms or interface.output_forms or self._output_names)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._interface.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._interface.outputs

    @property
    def threads(self) -> int:
        return self._session.threads

    @functools.cached_property
    def decoder(self) -> Decoder | None:
        """None unless it is a language model with a KV cache."""
        decoder, session = Decoder.of(self._interface), self._session
        return decoder and decoder._following(lambda: session.cache_length)

    def run(self, inputs: Any = None, *, out: Any = None) -> dict[str, Any]:
        """Runs the model on a dict of arrays by name, or on a bare array if it has one input.

        `out` names, in the same way, arrays to write outputs into in place of new ones.
        Strings, maps, sequences and optionals are as in ONNX Runtime.
        """
        if self._is_plain:
            return self._session.run(inputs, out)
        results, forms = self._run_tensors(inputs, out), self._interface.output_forms
        return presentation.presented(forms, results) if forms else results

    def _run_tensors(self, inputs: Any, out: Any = None) -> dict[str, Array]:
        """Gives the outputs as the module has them."""
        results = self._session.run(presentation.flattened(self._interface, inputs), out)
        return Outputs(results, self._output_names) if self._output_names else results

    def bind(self, outputs_to_inputs: Mapping[str, str] | None = None) -> None:
        """Has each of these outputs go back in as that input of the next run, and not be returned.

        On a device they stay there. They begin as zeros, with a length of 0 where that is open.
        Without an argument, it binds a decoder's KV cache.
        """
        if outputs_to_inputs is None:
            if not self.decoder:
                raise InputError(
                    "the model has no tokens and KV cache that Bevel recognizes. Give bind a dict "
                    "from the names of outputs to those of inputs."
                )
            outputs_to_inputs = self.decoder.cache
        if not isinstance(outputs_to_inputs, Mapping):
            raise InputError("bind takes a dict from the names of outputs to those of inputs.")
        self._session.bind(outputs_to_inputs)

    @property
    def cache_length(self) -> int:
        """The tokens in the bound KV cache, or 0."""
        return self._session.cache_length

    def reserve(self, tokens: int) -> None:
        """Checks that a context of this length fits, and keeps the bound KV cache from moving."""
        self._session.reserve(tokens)

    def truncate(self, tokens: int) -> None:
        """Cuts the bound KV cache back to its first tokens. It copies nothing."""
        self._session.truncate(tokens)

    def reset(self) -> None:
        """Clears the model's state, such as an LSTM's memory, and its bound inputs."""
        self._session.reset()

    def close(self) -> None:
        """Frees the threads, the code and the memory."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        sides = (", ".join(map(arrays.describe, side)) for side in (self.inputs, self.outputs))
        return f"<bevel.Model: {' -> '.join(sides)}>"

    def __reduce__(self) -> NoReturn:
        raise InputError("a Model cannot be pickled. Save its artifact, and load that there.")
