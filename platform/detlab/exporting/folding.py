"""Folding the normalization of a backbone's outputs into the convolutions that read them."""

import numpy as np
import onnx_ir as ir


def fold_input_norms(graph: ir.Graph) -> None:
    """Make each unpadded convolution of a `BatchNormalization` read that node's input, with equivalent weights.

    A padded convolution keeps its normalized input, since the shift does not apply to the padding.
    """
    for conv in graph:
        norm = conv.inputs[0].producer() if conv.op_type == "Conv" and conv.inputs[0] else None
        if norm is None or norm.op_type != "BatchNormalization":
            continue
        if any(conv.attributes.get_ints("pads", ())) or conv.attributes.get_int("group", 1) != 1:
            continue
        constants = [ir.convenience.get_const_tensor(value) for value in (*norm.inputs[1:], *conv.inputs[1:]) if value]
        arrays = [constant.numpy() for constant in constants if constant is not None]
        if len(arrays) < len(constants):
            continue
        gamma, beta, mean, variance, weight, *bias = arrays
        scale = gamma / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        folded_parameters = {
            "weight": weight * scale[:, None, None],
            "bias": weight.sum(axis=(2, 3)) @ (beta - mean * scale) + sum(bias),
        }
        conv.resize_inputs(3)
        conv.replace_input_with(0, norm.inputs[0])
        for index, (name, array) in enumerate(folded_parameters.items(), start=1):
            value = ir.Value(name=f"{conv.name}.folded_{name}", const_value=ir.tensor(array.astype(weight.dtype)))
            graph.register_initializer(value)
            conv.replace_input_with(index, value)
