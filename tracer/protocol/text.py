"""Keeps users' text from steering a terminal."""


def printable(text: str) -> str:
    """`text` with each control character spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
