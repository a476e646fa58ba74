"""The report: one page about a run, as a file or served live."""
