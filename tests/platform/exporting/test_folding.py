import numpy as np
import pytest
import torch
from torch.nn import functional as F

ir = pytest.importorskip("onnx_ir")
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize(("padding", "num_norms"), [(0, 0), (1, 1)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_fold_input_norms_folds_only_unpadded_convolutions_and_preserves_output(padding, num_norms, has_bias):
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    from detlab.exporting.folding import fold_input_norms

    torch.manual_seed(0)
    gamma, beta, mean, variance = torch.rand(4, 6) + 0.5
    images, parameters = torch.randn(2, 6, 5, 7), [torch.randn(4, 6, 3, 3), *[torch.randn(4)] * has_bias]
    tape, value_type = ir.tape.Tape(), ir.TensorType(ir.DataType.FLOAT)
    source = ir.Value(name="images", type=value_type)
    constants = [
        tape.initializer(ir.tensor(tensor.numpy()), name=f"constant{index}")
        for index, tensor in enumerate([gamma, beta, mean, variance, *parameters])
    ]
    normalized = tape.op("BatchNormalization", [source, *constants[:4]])
    output = tape.op("Conv", [normalized, *constants[4:]], {"pads": [padding] * 4})
    output.type = value_type
    graph = ir.Graph([source], [output], nodes=tape.nodes, initializers=constants, opset_imports={"": 20}, name="g")
    model = ir.Model(graph, ir_version=10)

    fold_input_norms(graph)
    RemoveUnusedNodesPass()(model)

    assert sum(node.op_type == "BatchNormalization" for node in graph) == num_norms
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    expected = F.conv2d(F.batch_norm(images, mean, variance, gamma, beta), *parameters, padding=padding)
    np.testing.assert_allclose(session.run(None, {"images": images.numpy()})[0], expected, atol=1e-4)
