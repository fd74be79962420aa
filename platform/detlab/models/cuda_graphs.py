"""CUDA graph capture and replay, and a check that a function is capturable."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
HOST_SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
HOST_SYNC_OPERATORS = {"aten::lift_fresh", "torchvision::nms"}  # lift_fresh creates a tensor from Python numbers
# Some torchvision releases launch it on the default stream, so a replay would silently skip it.
UNCAPTURABLE_OPERATORS = {"torchvision::deform_conv2d"}


class CaptureError(RuntimeError):
    """A function synchronizes with the host, or cannot be captured as a CUDA graph for another reason."""


class HostSyncGuard(TorchDispatchMode):
    """Raises `CaptureError` on any operation that forces a host-device synchronization.

    Run a function under this mode before capturing it, because a failed capture can leave torch's RNG unusable.
    """

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.name() in UNCAPTURABLE_OPERATORS:
            raise CaptureError(f"{operation} cannot be captured")
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        device_types = {tensor.device.type for tensor in tensors}
        if operation is aten._to_copy.default:
            synchronizes = len(device_types | {(kwargs.get("device") or tensors[0].device).type}) > 1
        elif operation is aten.copy_.default:
            synchronizes = len(device_types) > 1 and tensors[1].ndim > 0
        elif operation is aten.index.Tensor:
            synchronizes = any(index.dtype == torch.bool or index.device != tensors[0].device for index in tensors[1:])
        else:
            synchronizes = operation.name() in HOST_SYNC_OPERATORS or bool(HOST_SYNC_TAGS.intersection(operation.tags))
        if synchronizes and (device_types != {"cpu"} or operation is aten._to_copy.default):
            raise CaptureError(f"{operation} makes the host wait for the GPU")
        return operation(*args, **kwargs)


class CapturedGraph:
    """A CUDA graph of `function(*inputs)`. Call `function` once first: it cannot compile or autotune during capture.

    The graph shares a memory pool with `shared_pool_graphs`, so a result is valid only until any of them is replayed.
    """

    def __init__(
        self, function: Callable[..., Any], *inputs: Any, shared_pool_graphs: Iterable[CapturedGraph] = ()
    ) -> None:
        self.inputs, self.graph, stream = inputs, torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        pool = next((captured.graph.pool() for captured in shared_pool_graphs), None)
        try:
            # With thread_local, the prefetch thread can keep making CUDA calls during the capture.
            with torch.cuda.graph(self.graph, pool, capture_error_mode="thread_local"):
                self.result = function(*inputs)
        except RuntimeError as error:
            torch.cuda.set_stream(stream)  # a capture that fails to end leaves the capture stream current
            raise CaptureError(str(error.__context__ or error)) from error

    def __call__(self, *inputs: Any) -> Any:
        """Replay the graph on `inputs`. If an input has fewer rows than at capture, the rest keep their old values."""
        for static_input, value in zip(tree_leaves(self.inputs), tree_leaves(inputs), strict=True):
            if isinstance(static_input, Tensor):
                static_input[: len(value)] = value
        self.graph.replay()
        return self.result


def copy_static_inputs(inputs: Any, num_rows: int | None = None) -> Any:
    """Copy the tensors of `inputs` as static graph inputs, padded to `num_rows` by repeating the last row."""

    def copy_padded(tensor: Tensor) -> Tensor:
        return torch.cat([tensor, *[tensor[-1:]] * ((num_rows or len(tensor)) - len(tensor))])

    return tree_map_only(Tensor, copy_padded, inputs)
