"""PyTorch: module calls, parameters and, on request, operations are nodes."""

import torch

from tracer.core import source

source.add_library(torch.__file__)
