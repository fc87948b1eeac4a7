"""The microkernel for block-quantized weights: each block is summed by itself, and then scaled.

A block's sums fill the registers, so the accumulators stay in memory.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.backends.cpu.blocks.products import Block, Products
from bevel.compiler.backends.cpu.blocks.recognition import BlockGemm
from bevel.compiler.ir.arithmetic import broadcast, cast, multiply_add, reinterpret
from bevel.compiler.ir.blocks import PANEL
from bevel.compiler.ir.expression import ZERO, Expression, constant
from bevel.compiler.ir.loops import Buffer, Prefetch, buffer_of
from bevel.compiler.ir.patterns import loads_in
from bevel.compiler.ir.rewrite import bind
from bevel.support.types import FLOAT32


@dataclass(frozen=True)
class BlockMicrokernel:
    emitter: Emitter
    gemm: BlockGemm
    products: Products
    strips: Sequence[Expression]  # The first column of each.
    width: int  # Of a strip, which lies within a panel.
    lookahead: int  # In words of a column.

    @property
    def _lanes(self) -> Lanes:
        return Lanes.full(self.gemm.instruction.lanes)

    @property
    def _starts(self) -> range:
        """Of the vectors in a strip."""
        return range(0, self.width, self._lanes.width)

    @property
    def _columns(self) -> list[Expression]:
        """The first of each vector."""
        return [strip + start for strip in self.strips for start in self._starts]

    def emit(self, rows: Sequence[Expression], sums: Buffer, strip_size: int) -> None:
        """Fills `sums`, by strip, row and column. Each row is an offset, in terms of K."""
        emitter, gemm, lanes = self.emitter, self.gemm, self._lanes
        totals, strips = emitter.moving(sums), range(len(self.strips))
        in_row = [strip * strip_size + start for strip in strips for start in self._starts]
        places = [[row * self.width + at for at in in_row] for row in range(len(rows))]
        for place in itertools.chain(*places):
            emitter.store(totals, place, broadcast(constant(0, FLOAT32), lanes.width))
        left, starts = buffer_of(gemm.left).raw, (bind(row, {gemm.k[0]: ZERO}) for row in rows)
        pointers = [
            emitter.point(left._replace(name="row"), left, self._length(at)) for at in starts
        ]
        for number in emitter.loop("block", gemm.matrix.encoding.blocks):
            block = self._block(number, pointers)
            parts = self.products.sums(emitter, block)
            emitter.advance(totals, ZERO)  # Or clang would hold them in registers, and spill more.
            for row, row_places, row_parts in zip(block.rows, places, parts, strict=True):
                each = zip(row_places, row_parts, self._columns, block.zeros, strict=True)
                for place, part, column, zero in each:
                    scale = lanes.vectorize(gemm.matrix.scale(column + lanes.position, number))
                    total = lanes.vectorize(totals.read(place + lanes.position))
                    added = multiply_add(*self._factors(row, part, scale, zero), total)
                    emitter.store(totals, place, added)

    def _length(self, elements: Expression) -> Expression:
        """What so many of a row take in memory, if they are whole blocks."""
        return self.gemm.activations.length(elements) if self.gemm.activations else elements

    def _block(self, number: Expression, rows: Sequence[Buffer]) -> Block:
        emitter, matrix, lanes = self.emitter, self.gemm.matrix, self._lanes
        word, offset = number * matrix.encoding.words_in_block, self.products.offset
        start = self._length(word * matrix.encoding.per_word)
        rows = [emitter.point(row._replace(name="row"), row, start) for row in rows]
        words, places = matrix.words, (matrix.word_offset(one, word) for one in self._columns)
        columns = [emitter.point(words._replace(name="words"), words, place) for place in places]
        scalars = (matrix.zero(column + lanes.position, number) for column in self._columns)
        zeros = [lanes.vectorize(zero - offset if offset else zero) for zero in scalars]
        self._fetch_scales(number)
        fetch = functools.partial(self._fetch_words, columns[:: len(self._starts)])
        return Block(rows, columns, zeros, fetch)

    def _factors(
        self, row: Buffer, part: Expression, scale: Expression, zero: Expression
    ) -> tuple[Expression, Expression]:
        """Of what a block adds. A whole zero point comes off an integer sum exactly."""
        if not (activations := self.gemm.activations):
            return part, scale
        own_scale, own_sum = (
            reinterpret(row.read(word), FLOAT32)
            for word in (activations.scale_word, activations.sum_word)
        )
        return multiply_add(-zero, own_sum, cast(part, FLOAT32)), scale * own_scale

    def _fetch_words(self, strips: Sequence[Buffer], word: Expression) -> None:
        """Past the end of a panel, they are the next panel's."""
        for strip in strips if self.lookahead else ():
            self.emitter.add(Prefetch(strip, self.emitter.lower((word + self.lookahead) * PANEL)))

    def _fetch_scales(self, block: Expression) -> None:
        """And the zero points. Their streams are slower, so they are asked for further ahead."""
        matrix = self.gemm.matrix
        ahead = block + 2 * self.lookahead // matrix.encoding.words_in_block
        for strip in self.strips if self.lookahead else ():
            for load in *loads_in(matrix.scale(strip, ahead)), *loads_in(matrix.zero(strip, ahead)):
                self.emitter.add(Prefetch(buffer_of(load).raw, self.emitter.lower(load.offset)))
