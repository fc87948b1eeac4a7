"""Graph to graph. Each pass changes the graph in place."""

from collections.abc import Callable, Iterator

from bevel.ir.graph import Graph
from bevel.passes.attention import chain_attention
from bevel.passes.batches import loop_over_batches
from bevel.passes.boundaries import absorb_centring
from bevel.passes.dead_code import remove_dead_code
from bevel.passes.encodings import multiply_in_bfloat16, narrow_integers, narrow_to_bytes
from bevel.passes.fusion import fuse_elements, fuse_elements_and_padding, fuse_rows
from bevel.passes.layout import choose_layouts, choose_layouts_without_copies
from bevel.passes.lines import chain_lines
from bevel.passes.multipliers import take_top_words
from bevel.passes.winograd import allow_winograd
from bevel.targets import Target


def passes_for(target: Target) -> Iterator[Callable[[Graph], None]]:
    return _for_microcontrollers(target) if target.is_bare_metal else _with_caches(target)


def _with_caches(target: Target) -> Iterator[Callable[[Graph], None]]:
    def choose_encodings(graph: Graph) -> None:
        narrow_integers(graph, target)
        if target.precision == "bf16":
            multiply_in_bfloat16(graph)

    # First, since a dead consumer would keep its producer from fusing.
    yield remove_dead_code
    # Before rows, so that a bias or a residual goes to the matrix product that it follows, where
    # it is worked out once, and not to the normalisation after it, which reads it three times.
    yield from (fuse_elements, fuse_rows)
    # Before encodings, whose roundings are not the model's own.
    yield allow_winograd
    # After fusion, since only tensors that are still stored have a layout or an encoding.
    yield from (choose_layouts, choose_encodings)
    # These keep the layouts, and no other pass has to know what they make.
    yield from (chain_attention, chain_lines, loop_over_batches)


def _for_microcontrollers(target: Target) -> Iterator[Callable[[Graph], None]]:
    """In the same order. Their products gather rows from anywhere, so none is given a copy."""
    yield from (remove_dead_code, absorb_centring, fuse_elements_and_padding, fuse_rows)
    yield from (choose_layouts_without_copies, narrow_to_bytes)
    if not target.has_vectors:
        yield take_top_words
