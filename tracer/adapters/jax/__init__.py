"""JAX: a call of a `jax_jit` function is a step, and its Flax modules, named scopes and equations are the nodes.

The function is traced once with marks on what a jaxpr forgets (marks.py, models.py), and read into a program
(graph.py, scopes.py, program.py). For each choice of settings, a layout says what to measure (layout.py), and the
program is compiled with those measurements as one more output (evaluation.py, measuring.py), which becomes rows
(reporting.py).
"""
