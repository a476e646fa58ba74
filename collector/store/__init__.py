"""Writes a store: commits that survive a crash, and sealed files that plain readers can trust."""
