"""PyTorch: module calls, parameters and, on request, operations are nodes."""
