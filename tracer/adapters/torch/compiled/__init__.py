"""torch.compile: the modules inside a compiled region are nodes, as in eager mode.

docs/reference/compile.md has the method.
"""
