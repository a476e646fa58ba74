"""Finds out what a model's outputs depend on, by running its ops again on changed inputs."""
