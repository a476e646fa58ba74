"""Sees each operation, through a dispatch mode: for op nodes, and for checked mode."""
