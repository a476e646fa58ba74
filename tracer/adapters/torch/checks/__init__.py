"""Checked mode for PyTorch. Each rule is one file in `rules`, and `checker.py` gives them their events."""
