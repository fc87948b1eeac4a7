"""TVM's debug executor, whose runs also show where the time goes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NoReturn

from bevel.compat.tvm import nd
from bevel.compat.tvm.contrib.graph_executor import GraphModule
from bevel.compat.tvm.runtime import Executor, Library
from bevel.errors import InputError, UnsupportedError
from bevel.support.files import as_path

__all__ = ["GraphModuleDebug", "create"]

_TRACE = "execution.trace.json"

Folder = str | os.PathLike[str]


def create(
    graph_json_str: object,
    libmod: Library,
    device: nd.Device | Sequence[nd.Device],
    dump_root: Folder | None = None,
) -> GraphModuleDebug:
    """An artifact holds its own graph, so `graph_json_str` is not read."""
    if not isinstance(libmod, Library):
        raise InputError("debug_executor.create takes what load_module gives, after the graph.")
    cpu = device[0] if isinstance(device, Sequence) and len(device) == 1 else device
    return GraphModuleDebug(libmod._executor(cpu), device, graph_json_str, dump_root)


class GraphModuleDebug(GraphModule):
    def __init__(
        self,
        module: Executor,
        device: object = None,
        graph_json_str: object = None,
        dump_root: Folder | None = None,
    ) -> None:
        super().__init__(module)
        self._trace = as_path(dump_root) / _TRACE if dump_root else None
        if self._trace:
            try:
                self._trace.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot make {str(dump_root)!r}: {error.strerror}.") from None

    def run(self, **input_dict: Any) -> None:
        """Also prints each kernel's time, and writes a trace in `dump_root`."""
        super().run(**input_dict)
        report = self.profile()
        if self._trace:
            report.profile.save(self._trace)
        print(report.table())

    def debug_get_output(self, node: str | int, out: nd.NDArray | None = None) -> NoReturn:
        raise UnsupportedError(
            f"an artifact keeps no inner tensor such as {node!r}. Make it an output of the model, "
            "or let `bevel check` find the first layer that differs."
        )

    def exit(self) -> None:
        """Removes the trace alone, since the folder may hold the user's files."""
        if self._trace:
            self._trace.unlink(missing_ok=True)
