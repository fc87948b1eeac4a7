"""The caller's arrays: checked against the manifest, and put in the form that a module reads."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from bevel.artifact.aliases import without_aliases
from bevel.artifact.decoder import roles_in, steering_inputs
from bevel.artifact.decoder_inputs import DecoderInputs
from bevel.artifact.forms import Form
from bevel.artifact.interface import Interface, TensorInfo
from bevel.artifact.shapes import Place, Shapes, fixed_axes, sizes_by_axis
from bevel.errors import InputError
from bevel.runtime import presentation
from bevel.support import limits
from bevel.support.machine import require_memory
from bevel.support.text import show_shape
from bevel.support.types import Array

_Sizes = dict[int, tuple[int, str]]  # For each dimension so far, its size and where that came from.

_MADE_UP_SEED = 0


def by_name(
    given: Any, expected: Sequence[TensorInfo], role: str, weights: Container[str] = ()
) -> Mapping[str, Any]:
    """`given` as a mapping that has only expected names."""
    names = [info.name for info in expected]
    if not isinstance(given, Mapping):
        if len(names) != 1:
            raise InputError(f"the model's {role}s are {names}, so pass a dict of arrays by name.")
        return {names[0]: given}
    named = without_aliases(given, expected)
    for name in named:
        if name not in names and name in weights:
            raise InputError(
                f"{name!r} is a weight, and its value in the model is compiled in. To feed it, "
                "list it as an input, remove it from the initializers, and compile again."
            )
        if name not in names:
            import difflib  # Loading a model must be quick.

            close = difflib.get_close_matches(str(name), names, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(f"the model has no {role} {name!r}; its {role}s are {names}.{hint}")
    return named


def prepare_inputs(
    interface: Interface, given: Any, elsewhere: Mapping[str, tuple[int, ...] | None] | None = None
) -> tuple[list[Array], tuple[int, ...]]:
    """Dense arrays in the model's order, and the size of each dynamic dimension.

    Inputs that are `elsewhere` have at most a shape here, and are left out of the arrays.
    """
    named = by_name(
        {} if given is None else given, interface.inputs, "input", interface.fingerprints
    )
    known = {**named, **(elsewhere or {})}
    if missing := [describe(info) for info in interface.inputs if info.name not in known]:
        raise InputError(f"the model needs inputs that were not given: {', '.join(missing)}.")
    sizes: _Sizes = {}
    arrays = []
    for info in interface.inputs:
        if elsewhere and info.name in elsewhere:
            if (shape := elsewhere[info.name]) is not None:
                _match_shape(interface, shape, info, sizes)
            continue
        array = _as_array(named[info.name], info)
        if array.shape != info.shape:
            _match_shape(interface, array.shape, info, sizes)
        arrays.append(_dense(array, info))
    return arrays, tuple([sizes[position][0] for position in sorted(sizes)])


def prepare_some(
    interface: Interface, infos: Sequence[TensorInfo], named: Mapping[str, Any]
) -> tuple[list[Array], dict[int, int]]:
    """Those inputs as dense arrays, and the sizes of the dimensions that they have."""
    sizes, arrays = _Sizes(), [_as_array(named[info.name], info) for info in infos]
    for info, array in zip(infos, arrays, strict=True):
        _match_shape(interface, array.shape, info, sizes)
    return list(map(_dense, arrays, infos)), {at: size for at, (size, _) in sizes.items()}


def sizes_in(
    interface: Interface, named: Mapping[str, Any], asked: Mapping[Place, int] | None = None
) -> dict[Place, int]:
    """Of the dynamic axes that some inputs, or what is `asked`, settle. Others follow by name."""
    axes, sizes = interface.open_axes, _Sizes()
    for place, size in (asked or {}).items():
        _note_size(interface, sizes, place, size, "the shape that was asked for")
    for info in interface.inputs:
        if info.name in named:
            _match_shape(interface, _as_array(named[info.name], info).shape, info, sizes)
    names = [one.name for one in interface.dimensions]
    firsts = {names[position]: size for position, (size, _) in reversed(sizes.items())}
    return {
        place: sizes[position][0] if position in sizes else firsts[names[position]]
        for place, position in axes.items()
        if names[position] in firsts
    }


def shape_of(info: TensorInfo, sizes: Mapping[Place, int]) -> list[int]:
    """Of an input. A dynamic axis with no size is empty."""
    return [
        sizes.get((info.name, axis), 0) if isinstance(size, str) else size
        for axis, size in enumerate(info.shape)
    ]


def describe(info: TensorInfo) -> str:
    return f"{info.name!r} ({info.type}{show_shape(info.shape)})"


def _as_array(value: Any, info: TensorInfo) -> Array:
    if type(value) is np.ndarray:
        return value
    if np.ma.is_masked(value):
        raise InputError(f"the input {info.name!r} has masked elements. Fill them in first.")
    try:
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        return np.from_dlpack(value) if is_foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"the input {info.name!r}, a {type(value).__name__}, cannot be read as an array in "
            f"this CPU's memory: {error}"
        ) from error


def _match_shape(
    interface: Interface, shape: tuple[int, ...], info: TensorInfo, sizes: _Sizes
) -> None:
    if len(shape) != len(info.shape) or any(
        isinstance(wanted, int) and wanted != size
        for wanted, size in zip(info.shape, shape, strict=True)
    ):
        if len(shape) == len(info.shape):
            _check_forced(interface, {(info.name, axis): size for axis, size in enumerate(shape)})
        ranks = f" (rank {len(info.shape)}, not {len(shape)})" * (len(shape) != len(info.shape))
        raise InputError(
            f"the input {info.name!r} must have the shape {show_shape(info.shape)}, "
            f"but has {show_shape(shape)}{ranks}."
        )
    for axis, wanted in enumerate(info.shape):
        if isinstance(wanted, str):
            _note_size(interface, sizes, (info.name, axis), shape[axis], f"the input {info.name!r}")


def _note_size(interface: Interface, sizes: _Sizes, place: Place, size: int, source: str) -> None:
    position = interface.open_axes[place]
    first_size, first_source = sizes.setdefault(position, (size, source))
    if size != first_size:
        raise InputError(
            f"the dimension {interface.dimensions[position].name!r} is {first_size} in "
            f"{first_source} but {size} in {place[0]!r}, and must be the same in both."
        )
    if size > limits.OPEN_DIMENSION:
        name = interface.dimensions[position].name
        raise InputError(f"{name!r} is {size}, past the limit of {limits.OPEN_DIMENSION}.")


def _dense(array: Array, info: TensorInfo) -> Array:
    dtype, flags = np.dtype(info.type), array.flags
    if array.dtype == dtype and flags.c_contiguous and flags.aligned:
        return array
    # Those of ml_dtypes do not say when a value overflows, so nothing is converted to them.
    kinds = {array.dtype.kind, dtype.kind}
    is_same_kind = array.dtype == dtype or (
        dtype.isbuiltin == 1 and (len(kinds) == 1 or kinds == {"i", "u"})
    )
    if not is_same_kind:
        raise InputError(
            f"the input {info.name!r} must be {info.type}, but is {array.dtype}. "
            + (
                "If that is what you mean, convert it first."
                if not info.scale
                else f"Quantize it first, as round(x / {info.scale:.9g}) + {info.zero_point}."
            )
        )
    require_memory(array.size * dtype.itemsize, f"a dense copy of the input {info.name!r}")
    if dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, dtype):
        for extreme in int(array.min()), int(array.max()):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise InputError(
                    f"the input {info.name!r} holds {extreme}, too large for {info.type}."
                )
    try:
        with np.errstate(over="raise"):
            return np.array(array, dtype, order="C")
    except FloatingPointError:
        raise InputError(
            f"the input {info.name!r} holds a value too large for {info.type}."
        ) from None


def check_output(
    array: Any, info: TensorInfo, shape: tuple[int, ...], others: Sequence[Array], form: Form | None
) -> Array:
    """A buffer of the caller's that a run can write to as it is."""
    if -1 in shape:
        raise InputError(f"the size of {info.name!r} depends on data, so leave it out of out=.")
    if form and form.kind == "squeezed" and isinstance(array, np.ndarray):
        # As a run returns it, it may lack axes of size 1. Adding those never copies.
        fits = array.squeeze().shape == tuple(size for size in shape if size != 1)
        array = array.reshape(shape) if fits else array
    if not isinstance(array, np.ndarray) or (array.dtype, array.shape) != (info.type, shape):
        is_array = isinstance(array, np.ndarray)
        came = (
            f"{array.dtype}{show_shape(array.shape)}" if is_array else f"a {type(array).__name__}"
        )
        wanted = f"{info.type}{show_shape(shape)}"
        raise InputError(f"out[{info.name!r}] must be a NumPy array of {wanted}, but is {came}.")
    if not (array.flags.c_contiguous and array.flags.aligned and array.flags.writeable):
        raise InputError(f"out[{info.name!r}] must be contiguous and writeable.")
    if any(np.may_share_memory(array, other) for other in others):
        raise InputError(f"out[{info.name!r}] overlaps an input or another output.")
    return array


def made_up_inputs(
    interface: Interface,
    given: Any = None,
    shapes: Shapes | None = None,
    counts: tuple[int, int] | None = None,
) -> dict[str, Array]:
    """`given`, and valid values for the other inputs.

    Dynamic dimensions take their size from `given`, from `shapes`, or else their typical one.
    For a decoder, `counts` are the new tokens and those in a cache of zeros.
    """
    given = presentation.flattened(interface, given, omitted_is_empty=False)
    inputs = dict(
        by_name({} if given is None else given, interface.inputs, "input", interface.fingerprints)
    )
    settled = sizes_in(interface, inputs, _asked_sizes(interface, shapes or {}))
    generator, kept = np.random.default_rng(_MADE_UP_SEED), set(inputs)
    sizes = interface.typical_sizes | settled
    if roles := roles_in(interface):
        sizes, step = _step_of(interface, roles, settled, counts)
        inputs = step | inputs
    for info in interface.inputs:
        if info.name not in inputs:
            shape = shape_of(info, sizes)
            require_memory(
                math.prod(shape) * np.dtype(info.type).itemsize, f"making up {describe(info)}"
            )
            inputs[info.name] = _made_up(
                generator, info, shape, interface.index_limits.get(info.name)
            )
    forms = {name: form for name, form in interface.input_forms.items() if name not in kept}
    return inputs | presentation.made_up_structure(forms, inputs)


def _asked_sizes(interface: Interface, shapes: Shapes) -> dict[Place, int]:
    asked = sizes_by_axis(interface.declared_shapes, without_aliases(shapes, interface.inputs))
    _check_forced(interface, asked)
    return {place: size for place, size in asked.items() if place in interface.open_axes}


def _check_forced(interface: Interface, sizes: Mapping[Place, int]) -> None:
    for one in interface.forced_dimensions:
        if others := {sizes.get(place, one.typical) for place in one.places} - {one.typical}:
            raise InputError(
                f"{one.forced_by} takes {one.name!r} only at a size of {one.typical}, "
                f"not {min(others)}."
            )


def _step_of(
    interface: Interface,
    roles: DecoderInputs,
    settled: dict[Place, int],
    counts: tuple[int, int] | None,
) -> tuple[dict[Place, int], dict[str, Array]]:
    """All sizes for one run of a decoder, and the inputs that follow from them."""
    infos = {info.name: info for info in interface.inputs}
    known = settled | fixed_axes({name: info.shape for name, info in infos.items()})
    tokens, past = roles.counts(known, *(counts or _typical_counts(interface, roles, known)))
    if counts not in (None, (tokens, past)):
        raise InputError(
            "the inputs or shapes that were given settle the number of tokens. Leave those out, "
            "or else the prompt and the context."
        )
    sizes = interface.typical_sizes | roles.sizes(tokens, past) | known
    span = 8 * sizes[roles.tokens, 0] * (past + tokens)
    require_memory(span, f"making up the inputs for a context of {past + tokens} tokens")
    step = steering_inputs(roles, infos, sizes[roles.tokens, 0], tokens, past)
    step = {name: one for name, one in step.items() if [*one.shape] == shape_of(infos[name], sizes)}
    for info in map(infos.__getitem__, roles.pasts if counts else ()):
        step[info.name] = np.broadcast_to(np.zeros((), info.type), shape_of(info, sizes))
    return sizes, step


def _typical_counts(
    interface: Interface, roles: DecoderInputs, known: dict[Place, int]
) -> tuple[int, int]:
    """Within the model's limit. Some exports take several tokens only with an empty cache."""
    tokens, past = roles.counts(interface.typical_sizes)
    if not interface.takes_typical_sizes:
        tokens = roles.counts(known, 1, past)[0]
        past = past if tokens == 1 else 0
    if not (limit := interface.context_limit):
        return tokens, past
    tokens, earlier = roles.counts(known, min(tokens, limit), 0)
    return max(min(tokens, limit - earlier), 1), max(min(past, limit - tokens), 0)


def _made_up(
    generator: np.random.Generator, info: TensorInfo, shape: list[int], limit: int | None
) -> Array:
    """Other integers are ones, which suit masks, counts and divisors alike."""
    dtype: Any = np.dtype(info.type)
    if "float" in info.type:
        drawn: Any = dtype if dtype.itemsize >= 4 else np.float32
        return np.asarray(generator.standard_normal(shape, drawn), dtype)
    if info.scale and not limit:
        return generator.integers(
            np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True
        )
    if dtype.kind in "iu" and (limit or dtype.itemsize == 1):
        return generator.integers(0, min(limit or 256, np.iinfo(dtype).max + 1), shape, dtype)
    if dtype.kind == "V":  # Integers of 2 or 4 bits, which keep the low bits of a byte.
        return generator.integers(0, 16, shape, np.uint8).astype(dtype)
    return np.ones(shape, dtype)
