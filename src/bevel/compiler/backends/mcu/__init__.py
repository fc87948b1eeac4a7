"""The back end for microcontrollers: one static arena, no threads, and budgets to keep."""
