"""C for a static module: kernels with plain parameters, and one entry point that calls them."""

from __future__ import annotations

from collections.abc import Iterator

from bevel.compiler.backends.common.c.expressions import ExpressionPrinter
from bevel.compiler.backends.common.c.files import INCLUDE, KernelSource, function, joined
from bevel.compiler.backends.common.c.statements import StatementPrinter
from bevel.compiler.ir import loops
from bevel.compiler.ir.expression import Expression, Opcode
from bevel.compiler.ir.loops import Kernel, KernelModule
from bevel.support.types import FLOAT32

ENTRY = "bevel_run_static"


def kernel_source(kernel: Kernel) -> KernelSource:
    printer = _KernelPrinter()
    text = kernel_function("BEVEL_INTERNAL", kernel, printer)
    return KernelSource(kernel.name, printer.definitions(), joined(text))


def entry_source(module: KernelModule) -> str:
    printer = ExpressionPrinter()
    declarations = [
        f"BEVEL_INTERNAL void {kernel.name}({', '.join(_parameters(kernel, printer))});"
        for kernel in module.kernels
    ]
    entry = entry_function("", module, printer)
    return joined([INCLUDE, '#include "bevel_static.h"'], declarations, entry)


def whole_source(module: KernelModule) -> str:
    """Everything, with no global name, for a file that has the headers and BEVEL_COMPARE."""
    printer = _PortablePrinter(may_alias=True)
    kernels = [kernel_function("BEVEL_APART", kernel, printer) for kernel in module.kernels]
    entry = entry_function("static", module, printer)
    return joined(printer.definitions(), *kernels, entry)


def kernel_function(linkage: str, kernel: Kernel, printer: ExpressionPrinter) -> list[str]:
    heading = f"{linkage} void {kernel.name}"
    body = StatementPrinter(kernel.body, printer)
    return [f"/* {kernel.description} */", *function(heading, _parameters(kernel, printer), body)]


def entry_function(linkage: str, module: KernelModule, printer: ExpressionPrinter) -> list[str]:
    parameters = ["const char *weights", "char *arena", "char *state", "bevel_watch *watch"]
    *lines, end = function(
        f"{linkage} int32_t {ENTRY}".strip(), parameters, _EntryPrinter(module.run, printer)
    )
    return [*lines, "    return BEVEL_OK;", end]


def _parameters(kernel: Kernel, printer: ExpressionPrinter) -> list[str]:
    """None is `restrict`: an output may lie over an input."""
    buffers = [
        f"{'const ' * (position > 0)}{printer.pointee(buffer.dtype)} *{buffer.name}"
        for position, buffer in enumerate(kernel.buffers)
    ]
    sizes = [f"bevel_index {printer.text(size)}" for size in kernel.sizes]
    return [*buffers, *sizes, "bevel_index first_task", "bevel_index end_task", "void *scratch"]


class _KernelPrinter(ExpressionPrinter):
    """Hides the floats that are converted or compared, where clang would miscompile those."""

    def _compared(self, operand: Expression) -> str:
        text = self.enclosed(operand)
        is_hidden = operand.dtype is FLOAT32 and operand.lanes > 1
        return f"BEVEL_UNMERGED_VECTOR({text})" if is_hidden else text

    def _unary(self, node: Expression, name: str) -> str:
        (operand,), is_vector = node.operands, node.lanes > 1
        macro = "BEVEL_UNMERGED_VECTOR" if is_vector else "BEVEL_UNMERGED"
        if node.opcode is Opcode.CAST and node.dtype is FLOAT32 and not operand.dtype.is_float:
            return f"{macro}({super()._unary(node, name)})"
        if node.opcode is Opcode.CAST and operand.dtype is FLOAT32 and not node.dtype.is_float:
            value = f"{macro}({self.enclosed(operand)})"
            return f"__builtin_convertvector({value}, {name})" if is_vector else f"({name}){value}"
        return super()._unary(node, name)


class _PortablePrinter(_KernelPrinter):
    """Leaves it to a macro to compare vectors, since not every compiler can."""

    def _comparison(self, node: Expression, operator: str, name: str) -> str:
        if node.lanes == 1:
            return super()._comparison(node, operator, name)
        left, right = map(self._compared, node.operands)
        return f"BEVEL_COMPARE({name}, {left}, {operator}, {right})"

    def _flags_as_mask(self, flags: str, name: str) -> str:
        widened = f"__builtin_convertvector({flags}, {name})"
        return f"BEVEL_COMPARE({name}, {widened}, !=, {name}_broadcast(0))"


class _EntryPrinter(StatementPrinter):
    _error = "watch->error."

    def _launch(self, launch: loops.Launch) -> Iterator[str]:
        arguments = [f"(void *)({self._address(address)})" for address in launch.buffers]
        arguments += map(self._print.text, launch.sizes)
        scratch, tasks = self._address(launch.scratch) if launch.scratch else "0", int(launch.tasks)

        def call(first: str, end: str) -> str:
            return f"{launch.kernel.name}({', '.join([*arguments, first, end, scratch])});"

        yield f"if (watch->enter) watch->enter(watch, {launch.number});"
        if group := launch.backwards:
            last = (tasks - 1) // group * group
            yield f"for (bevel_index task = {last}; task >= 0; task -= {group})"
            yield f"    {call('task', f'index_minimum(task + {group}, {tasks})')}"
        elif tasks:
            yield call("0", str(tasks))
