"""Takes rows from the row buffer to a collector, exactly once."""
