"""The vocabulary that the tracer, the collector and analysis share: tables, messages and paths."""
