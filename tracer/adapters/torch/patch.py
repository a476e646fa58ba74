"""Replaces a function of PyTorch's, out of Dynamo's sight."""

from functools import partial

from tracer.adapters.torch import internals
from tracer.core import patch

Patch = partial(patch.Patch, decorate=internals.never_compiled)
