"""Shares out the rows of a kernel that needs memory of its own for each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.nest import Plan
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import minimum
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Index

_MOST_WORKSPACES = 16


class RowShares(NamedTuple):
    """With scratch memory each row is a task. A workspace has a part for each task, so then there
    are only a few."""

    rows: Expression
    has_workspace: bool

    @property
    def tasks(self) -> Expression:
        return minimum(self.rows, _MOST_WORKSPACES) if self.has_workspace else self.rows

    @property
    def each(self) -> Expression:
        return index.ceiling_divide(self.rows, _MOST_WORKSPACES) if self.has_workspace else ONE

    def loop(self, emitter: Emitter) -> Iterator[Expression]:
        """Over the rows of the tasks that a call is given."""
        for (task,) in emitter.tasks([self.tasks]):
            end = task + 1 if self.each is ONE else minimum((task + 1) * self.each, self.rows)
            yield from emitter.loop("row", self.rows, task * self.each, end)

    def plan(
        self, emitter: Emitter, name: str, schedule: str, work: Index, size: Expression
    ) -> Plan:
        """`work` and `size`, in bytes, are those of one row."""
        scratch, workspace = (ZERO, size * self.tasks) if self.has_workspace else (size, ZERO)
        kernel = emitter.kernel(name, schedule, self.tasks, self.each * work, scratch)
        return Plan(kernel, workspace_bytes=workspace)
