"""The intermediate representations: one expression language, the graph, and loops.

Like every subpackage, this is private to Bevel.
"""

from bevel.compiler.ir.arithmetic import apply
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.printer import show

Expression.apply, Expression.show = apply, show
