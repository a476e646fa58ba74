"""Measures tensors and times calls on an accelerator, without making the host wait."""
