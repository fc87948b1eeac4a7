"""The intermediate representations: one expression language, the graph, and loops.

Like every subpackage, this is private to Bevel.
"""

# `expression` and `arithmetic` refer to each other, and must load in this order.
from bevel.ir import expression as expression
