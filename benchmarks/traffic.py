"""Count the memory traffic of one uncompiled forward and backward pass on a GPU, without a GPU.

    python benchmarks/traffic.py                                       FCOS, RetinaNet and Faster R-CNN at 16 x 512x512
    python benchmarks/traffic.py step:centernet:16x512x512 --boxes 902

This is a count, not a timing. Each operation is charged the bytes of its inputs and outputs, on tensors without data,
in bf16 and through the GPU's code paths. Caches and layout copies inside an operation are not modeled.
"""

import argparse
from collections import Counter
from typing import Any
from unittest.mock import patch

import torch
import workloads
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry
from workloads import Case

from detlab_detectors.tensors import Noise, Targets

CASES = [f"step:{name}:16x512x512" for name in ("fcos", "retinanet", "faster-rcnn")]
WITHOUT_TRAFFIC = ("empty", "new_empty", "_unsafe_view")


class TrafficCounter(TorchDispatchMode):
    """Sums the FLOPs of convolutions and matrix products, and the bytes of every other operation by name."""

    def __init__(self) -> None:
        super().__init__()
        self.num_operations = self.flops = self.bias_bytes = 0
        self.bytes_by_operation: Counter[str] = Counter()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        if operation.is_view or operation.namespace == "prim" or name.startswith(WITHOUT_TRAFFIC):
            return result
        self.num_operations += 1
        if count_flops := flop_registry.get(operation.overloadpacket):
            self.flops += count_flops(*args, **(kwargs or {}), out_val=result)
            if name == "convolution" and args[2] is not None:  # PyTorch adds the bias after cuDNN's convolution
                self.bias_bytes += 2 * count_bytes(result)
        else:
            self.bytes_by_operation[name] += count_bytes((args, result))
        return result


def count_bytes(values: Any) -> int:
    """Return the size of the tensors in `values`. A broadcast tensor counts its storage once."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    return sum(min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes()) for tensor in tensors)


def count_traffic(case: Case, max_boxes: int) -> TrafficCounter:
    detector = workloads.build_detlab_model(case)[1].to(memory_format=torch.channels_last).train()
    images, boxes, labels = workloads.make_random_batch(case)
    inputs = images, Targets.pad(boxes, labels, slots=max_boxes), Noise(torch.arange(case.batch))

    def remove_data(tensor: torch.Tensor) -> torch.Tensor:
        empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        return empty.requires_grad_(tensor.requires_grad)

    # Autograd needs a real device behind a fake tensor, so these are CPU tensors that report being on a GPU.
    with FakeTensorMode(), patch.multiple(FakeTensor, is_cpu=False, is_cuda=True, create=True):
        for module in detector.modules():
            for tensors in (module._parameters, module._buffers):
                tensors.update(tree_map_only(torch.Tensor, remove_data, dict(tensors)))
        images, targets, noise = tree_map_only(torch.Tensor, remove_data, inputs)
        with TrafficCounter() as counter:
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                loss = detector.total_loss(detector.losses(detector(images), targets, noise))
            trainable = [parameter for parameter in detector.parameters() if parameter.requires_grad]
            torch.autograd.grad(loss, trainable, materialize_grads=True)
    return counter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--boxes", type=int, nargs="+", default=[100, 902], help="padded boxes per image")
    parser.add_argument("--backbone", default="resnet50")
    options = parser.parse_args()
    for name in options.cases:
        for max_boxes in options.boxes:
            counter = count_traffic(Case.parse(name, options.backbone), max_boxes)
            largest = counter.bytes_by_operation.most_common(8)
            print(
                f"{name}, {max_boxes} boxes: {counter.num_operations} operations, {counter.flops / 1e12:.1f} TFLOP, "
                f"{counter.bytes_by_operation.total() / 1e9:.1f} GB outside convolutions and products, "
                f"{counter.bias_bytes / 1e9:.1f} GB for their biases\n   ",
                ", ".join(f"{operation} {num_bytes / 1e9:.1f}" for operation, num_bytes in largest),
            )


if __name__ == "__main__":
    main()
