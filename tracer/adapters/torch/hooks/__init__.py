"""The hooks on modules, on the backward pass and on optimizers."""
