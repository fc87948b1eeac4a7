"""The microkernel for block-quantized weights: each block is summed by itself, and then scaled."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.long_sums import LONGEST_PLAIN_DEPTH, spans
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.backends.cpu.blocks.products import Chunk, Products
from bevel.compiler.backends.cpu.blocks.recognition import BlockGemm
from bevel.compiler.backends.cpu.gemm.microkernel import Accumulators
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
    lookahead: int  # In cache lines of a panel's words.

    @property
    def _lanes(self) -> Lanes:
        return Lanes.full(self.gemm.instruction.lanes)

    @property
    def _columns(self) -> list[Expression]:
        """The first of each vector."""
        starts = range(0, self.width, self._lanes.width)
        return [strip + start for strip in self.strips for start in starts]

    def emit(self, rows: Sequence[Expression]) -> Accumulators:
        """Returns the accumulators, by row and vector. Each row is an offset, in terms of K."""
        emitter, gemm = self.emitter, self.gemm
        zero = broadcast(constant(0, FLOAT32), self._lanes.width)
        totals = [[emitter.mutable(zero, "sum") for _ in self._columns] for _ in rows]
        starts = [bind(row, {gemm.k[0]: ZERO}) for row in rows]
        left = buffer_of(gemm.left).raw._replace(name="row")
        pointers = [emitter.point(left, buffer_of(gemm.left), self._length(at)) for at in starts]
        encoding = gemm.matrix.encoding
        for block in self._loop("block", totals, encoding.blocks, 1):
            start = self._length(block * encoding.words_in_block * encoding.per_word)
            records = [emitter.point(left, row, start) for row in pointers]
            self._add_scaled(totals, self._sums_of(block, records), block, records)
        return totals

    def _length(self, elements: Expression) -> Expression:
        """What so many of a row take in memory, if they are whole blocks."""
        return self.gemm.activations.length(elements) if self.gemm.activations else elements

    def _loop(self, hint: str, sums: Accumulators, count: int, terms: int) -> Iterator[Expression]:
        flat, steps = list(itertools.chain(*sums)), constant(count)
        for span in spans(self.emitter, flat, (ZERO, steps), steps, terms, LONGEST_PLAIN_DEPTH):
            yield from self.emitter.loop(hint, steps, *span)

    def _sums_of(self, block: Expression, records: Sequence[Buffer]) -> Accumulators:
        emitter, products, matrix = self.emitter, self.products, self.gemm.matrix
        words, elements = matrix.encoding.words_in_block, products.words * matrix.encoding.per_word
        stride = elements // 4 if self.gemm.activations else elements
        sums, zeros = products.start(emitter, len(records), len(self._columns)), self._zeros(block)
        self._fetch_scales(block)
        for number in self._loop("chunk", sums, words // products.words, elements):
            word = block * words + number * products.words
            columns = [
                emitter.point(Buffer("words", matrix.words.dtype), matrix.words, offset)
                for offset in (matrix.word_offset(column, word) for column in self._columns)
            ]
            self._fetch_words(columns[:: len(columns) // len(self.strips)])
            rows = [
                emitter.point(row._replace(name="row"), row, number * stride) for row in records
            ]
            products.add(emitter, sums, Chunk(rows, columns, zeros))
        return products.by_row(sums)[: len(records)]

    def _zeros(self, block: Expression) -> list[Expression]:
        lanes, matrix = self._lanes, self.gemm.matrix
        zeros = (matrix.zero(column + lanes.position, block) for column in self._columns)
        offset = self.products.offset
        return [lanes.vectorize(zero - offset if offset else zero) for zero in zeros]

    def _add_scaled(
        self, totals: Accumulators, sums: Accumulators, block: Expression, records: Sequence[Buffer]
    ) -> None:
        emitter, lanes, activations = self.emitter, self._lanes, self.gemm.activations
        scalars = (self.gemm.matrix.scale(one + lanes.position, block) for one in self._columns)
        columns = list(zip(map(lanes.vectorize, scalars), self._zeros(block), strict=True))
        for record, row_totals, row_sums in zip(records, totals, sums, strict=True):
            for (scale, zero), total, part in zip(columns, row_totals, row_sums, strict=True):
                if activations:  # With whole zero points, they come off exactly.
                    own_scale, own_sum = (
                        reinterpret(record.read(word), FLOAT32)
                        for word in (activations.scale_word, activations.sum_word)
                    )
                    part = multiply_add(-zero, own_sum, cast(part, FLOAT32))
                    scale *= own_scale
                emitter.assign(total, multiply_add(part, scale, total))

    def _fetch_words(self, strips: Sequence[Buffer]) -> None:
        """After the last block of a panel, that is the next panel's."""
        lines = range(self.lookahead, self.lookahead + self.products.words)
        for words, line in itertools.product(strips, lines if self.lookahead else ()):
            self.emitter.add(Prefetch(words, constant(line * PANEL)))

    def _fetch_scales(self, block: Expression) -> None:
        matrix = self.gemm.matrix
        ahead = block + 2 * self.lookahead // matrix.encoding.words_in_block
        for strip in self.strips if self.lookahead else ():
            for load in *loads_in(matrix.scale(strip, ahead)), *loads_in(matrix.zero(strip, ahead)):
                self.emitter.add(Prefetch(buffer_of(load).raw, self.emitter.lower(load.offset)))
