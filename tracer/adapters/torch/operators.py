"""What kind of thing each operator is, and what a user would call it."""

import re
from typing import Any

import torch

from tracer.adapters.torch import internals

USER_NAMES = {
    **dict.fromkeys(["native_batch_norm", "native_batch_norm_legit", "cudnn_batch_norm"], "batch_norm"),
    **dict.fromkeys(["native_batch_norm_legit_no_training", "batch_norm_with_update"], "batch_norm"),
    **dict.fromkeys(["mm", "bmm", "mv"], "matmul"),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], "nll_loss"),
    **dict.fromkeys(["mkldnn_rnn_layer", "thnn_fused_lstm_cell"], "lstm"),
    "native_layer_norm": "layer_norm",
    "native_group_norm": "group_norm",
    "fused_rms_norm": "rms_norm",
    "native_dropout": "dropout",
    "safe_softmax": "softmax",
    "log_sigmoid_forward": "logsigmoid",
    "max_pool2d_with_indices": "max_pool2d",
    "max_pool3d_with_indices": "max_pool3d",
    "linalg_vector_norm": "norm",
    "cdist_forward": "cdist",
    "euclidean_dist": "cdist",
    "pdist_forward": "pdist",
    "weight_norm_interface": "weight_norm",
    "constant_pad_nd": "pad",
    "rsub": "sub",
    "to_copy": "to",
    "unsafe_view": "view",
    "unsafe_split": "split",
    "reshape_alias": "reshape",
    "local_scalar_dense": "item",
    "lift_fresh": "tensor",
}
_PRODUCTS = {"addmm", "mm", "bmm"}

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "view_as", "reshape_as"}
_PLAIN_VIEWS = {"t", "transpose", "permute", "view", "detach", "expand", "select", "slice", "unsqueeze"}
_MOVERS = _RESHAPES | {
    *("cat", "stack", "clone", "copy", "to", "type_as", "contiguous", "where", "masked_fill", "masked_scatter"),
    *("masked_select", "fill", "fill_diagonal", "full", "full_like", "new_full", "scalar_tensor", "tensor", "index"),
    *("index_put", "index_put_impl", "index_select", "index_copy", "index_fill", "gather", "scatter", "take"),
    *("embedding", "pad", "pad_sequence", "pack_padded_sequence", "pad_packed_sequence", "triu", "tril", "flip"),
    *("roll", "repeat", "repeat_interleave", "tile", "slice_scatter", "select_scatter", "slice_backward"),
    *("select_backward", "diag_embed", "diagonal_scatter", "sort", "topk", "maximum", "minimum", "clamp"),
    *("clamp_min", "clamp_max", "nan_to_num", "threshold", "narrow", "chunk", "split", "unbind", "transpose"),
    *("permute", "expand", "expand_as", "unsqueeze", "detach"),
}
_HARMLESS = {
    *("cat", "stack", "clone", "embedding", "index_select", "gather", "slice_backward", "select_backward"),
    *("relu", "threshold_backward", "tanh", "sigmoid", "max_pool2d", "zeros", "zeros_like", "ones", "ones_like"),
}
_MASK_KEEPERS = {"add", "sub", "neg", "log_softmax", "baddbmm", "scaled_dot_product_attention"}
_OVERWRITERS = {"copy", "fill", "zero", "uniform", "normal", "bernoulli", "random", "exponential"}
_PLAIN_IN_PLACE = _MOVERS | _OVERWRITERS | {"relu", "add", "sub", "mul", "lerp", "addcmul", "hardtanh", "leaky_relu"}
_UNWRITTEN = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
    "resize",
    "set",
}
_WITH_WORKING_OUTPUTS = re.compile(r"scaled_dot_product_\w+_attention(_for_cpu)?|\w+_attention_forward|ctc_loss")
_FOREIGN_NAMESPACES = {"profiler", "c10d", "_c10d_functional", "prim"}


class Operator:
    def __init__(self, func: Any) -> None:
        self.func = func
        self.run, schema = internals.callable_and_schema(func)
        self.keys_of_parts = internals.keys_of_parts(func)
        self.aten_name = re.sub(r"^(foreach|amp_foreach)_", "", func.__name__.split(".")[0].strip("_"))
        name = USER_NAMES.get(self.aten_name, self.aten_name)
        self.name = "scaled_dot_product_attention" if re.match(r"scaled_dot_product_(?!.*backward)", name) else name
        self.is_bookkeeping = (
            schema is None or func.namespace in _FOREIGN_NAMESPACES or name.startswith(("sym_", "is_"))
        )
        """Not an op of the program's on values that can be read."""
        arguments = schema.arguments if schema else []
        self.written = [
            (at, arg.name) for at, arg in enumerate(arguments) if arg.alias_info and arg.alias_info.is_write
        ]
        if name == "batch_norm":  # its schema does not admit to the running statistics
            self.written = [(at, arg.name) for at, arg in enumerate(arguments) if arg.name.startswith("running_")]
        if name.startswith("fused_adam"):  # gradients are read just before, and a bad mean ruins its parameter too
            self.written = [(at, arg) for at, arg in self.written if arg not in ("grads", "exp_avgs")]
        tags = getattr(func, "tags", ())
        changes_layout = torch.Tag.inplace_view in tags and name != "tensor"
        # A composite such as `reshape` arrives whole under inference_mode, and may copy.
        self.is_view = changes_layout or (getattr(func, "is_view", False) and not internals.is_composite(func))
        self.is_plain_view = self.is_view and self.aten_name in _PLAIN_VIEWS
        """Its kernel only makes new sizes and strides, whatever kind of tensor it is given."""
        self.has_working_outputs = bool(_WITH_WORKING_OUTPUTS.fullmatch(self.aten_name)) and len(schema.returns) > 1
        """Only its first output is a result. The others are for its backward pass, and are padded with Inf."""
        self.is_unwritten = name in _UNWRITTEN
        self.makes_values = not self.is_unwritten and (not self.is_view or name == "tensor")
        self.is_reshape = name in _RESHAPES
        self.moves = name in _MOVERS
        self.is_harmless = name in _HARMLESS
        """It gives finite values for finite ones."""
        self.overwrites = name in _OVERWRITERS
        self.keeps_masks = self.name in _MASK_KEEPERS
        self.is_pointwise = torch.Tag.pointwise in tags or name in ("to", "copy", "detach", "where", "masked_fill")
        self.is_loss = name.endswith("loss") or name.startswith("binary_cross_entropy")
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_list_op = func.__name__.startswith(("_foreach_", "_fused_", "_amp_foreach")) and name != "rms_norm"
        self.may_ruin_input = bool(self.written) and name not in _PLAIN_IN_PLACE and not self.is_list_op
        """Whether its overwritten input is worth a copy, in case it turns out to be evidence."""
        self.may_ruin_input |= self.is_list_op and name in ("addcdiv", "div", "sqrt")
        self.needs_earlier_values = self.may_ruin_input or (
            bool(self.written) and not (self.overwrites or self.is_view or self.is_list_op)
        )
        self.argument_names = [arg.name for arg in arguments]
        self.depends_on_context = self.aten_name in _PRODUCTS or self.aten_name == "convolution"
        self.is_product = self.depends_on_context or name in ("matmul", "baddbmm")
        rates = ("p",) if "dropout" in name else ("dropout_p", "dropout")
        self.dropout_argument = next((at for at, arg in enumerate(arguments) if arg.name in rates), None)

    @staticmethod
    def only_moves(name: str) -> bool:
        return name in _MOVERS or name in _PLAIN_VIEWS

    def dropout_rate(self, args: Any, kwargs: Any) -> float:
        """0 unless this call drops elements at random."""
        if self.dropout_argument is None:
            return 0.0
        given = dict(zip(self.argument_names, args, strict=False)) | kwargs
        return 0.0 if given.get("train") is False else given.get(self.argument_names[self.dropout_argument], 0.0)

    def without_dropout(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Arguments with which it draws nothing."""
        at = self.dropout_argument
        if at is None:
            return args, kwargs
        name = "train" if self.name == "dropout" else self.argument_names[at]  # that one draws even at a rate of 0
        at, off = self.argument_names.index(name), False if name == "train" else 0.0
        return ([*args[:at], off, *args[at + 1 :]], kwargs) if at < len(args) else (args, kwargs | {name: off})

    def name_in_context(self, args: Any, module_class: str | None, follows_transpose: bool) -> str:
        if self.aten_name == "convolution":
            return f"conv{'_transpose' * bool(args[6])}{args[1].dim() - 2}d"
        in_linear = module_class is not None and module_class.endswith("Linear")
        return "linear" if in_linear or (follows_transpose and self.aten_name == "addmm") else self.name


_operators: dict[int, Operator] = {}
"""By `id`, since an overload's hash is a Python call. Each entry keeps its overload alive."""
known_operator = _operators.get


def describe(func: Any) -> Operator:
    return _operators.setdefault(id(func), Operator(func))
