"""Adapters turn a framework's events into node events."""
