"""What every adapter builds on: settings, steps, node names, statistics and the row buffer."""
