"""The rules of checked mode. A new one is a file here, and a line in `checker.RULES`."""
