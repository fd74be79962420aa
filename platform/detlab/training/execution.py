"""Running a step's backward pass and update eagerly or compiled, in both cases with or without CUDA graphs."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from detlab.config.schema import Execution
from detlab.errors import UsageError
from detlab.models.cuda_graphs import CapturedGraph, CaptureError, HostSyncGuard, copy_static_inputs
from detlab.models.hardware import disable_cudnn_benchmark
from detlab_pipelines.batching.train_batcher import TrainBatch

MIN_STEPS_FOR_CAPTURE, MIN_STEPS_FOR_COMPILATION = 50, 10_000
COMPILE_FALLBACKS: dict[Execution, Execution] = {"captured": "replayed", "compiled": "eager"}
CAPTURE_FALLBACKS: dict[Execution, Execution] = {"captured": "compiled", "replayed": "eager"}
TOLERANCE = 0.2  # relative error allowed in addition to the eager pass's noise


def choose_execution(requested: str, device: torch.device, num_steps: int) -> tuple[Execution, str]:
    """Return the execution mode for `num_steps` steps of one network, and the reason for the choice."""
    if requested in CAPTURE_FALLBACKS and device.type != "cuda":
        raise UsageError(f"execution={requested} needs a GPU. On a CPU, set execution=eager or compiled.")
    if requested != "auto":
        return cast(Execution, requested), "as requested"
    if device.type != "cuda":
        return "eager", "on a CPU"
    if num_steps < MIN_STEPS_FOR_CAPTURE:
        return "eager", f"only {num_steps} steps"
    if num_steps < MIN_STEPS_FOR_COMPILATION:
        return "replayed", f"{num_steps:,} steps would not amortize compilation"
    return "captured", f"{num_steps:,} steps amortize compilation"


def list_box_capacities(execution: Execution, max_boxes: int) -> tuple[int, ...]:
    """Return the padded box counts of a run whose fullest image has `max_boxes`. Each has its own graph.

    A compiled step has few, since each is another compilation, and padding costs its fused kernels little.
    """
    capacity, ratio = (128, 8) if execution in COMPILE_FALLBACKS else (16, 4)
    capacities = []
    while 2 * capacity <= max_boxes:
        capacities.append(capacity)
        capacity *= ratio
    return *capacities, max_boxes


def _compile_loss(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `loss_fn`. The cache is per function, so this process's next detector of the same shape reuses it."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):  # a reboot clears the default
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path.home() / ".cache/detlab/inductor")
    # A reused actor may train many networks, and by default the ninth would silently run eagerly.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    return torch.compile(loss_fn, dynamic=False)


class StepExecutor:
    """Runs a step in the fastest execution mode that works, and appends each fallback to `warnings`.

    `backward(loss_fn, batch)` adds to `accumulators` and may modify `buffers`. `update()` takes no arguments.
    `can_split_batch` states that the microbatches of a batch accumulate the same values as the whole batch.
    """

    def __init__(
        self,
        execution: Execution,
        loss_fn: Callable[..., Any],
        backward: Callable[[Any, TrainBatch], None],
        update: Callable[[], None],
        accumulators: list[Tensor],
        buffers: Iterable[Tensor],
        can_split_batch: bool,
    ) -> None:
        self.execution, self.can_split_batch = execution, can_split_batch
        self.eager_backward, self.eager_update = partial(backward, loss_fn), update
        self.compiled_backward = partial(backward, _compile_loss(loss_fn)) if execution in COMPILE_FALLBACKS else None
        self.accumulators, self.mutated_tensors = accumulators, [*accumulators, *buffers]
        self.graphs: dict[Any, CapturedGraph] = {}  # backward passes, keyed by batch shapes
        self.update_graph: CapturedGraph | None = None
        self.warnings: list[str] = []

    def backward(self, batch: TrainBatch) -> None:
        if self.execution in CAPTURE_FALLBACKS and _get_batch_shapes(batch) not in self.graphs:
            self._try_capture(partial(self._capture_backward, copy_static_inputs(batch)))
        self.graphs.get(_get_batch_shapes(batch), self._launch_backward)(batch)

    def update(self) -> None:
        (self.update_graph or self.eager_update)()
        if self.execution in CAPTURE_FALLBACKS and not self.update_graph:  # the optimizer state now exists
            self._try_capture(self._capture_update)

    def _launch_backward(self, batch: TrainBatch) -> None:
        if self.compiled_backward and self.execution in COMPILE_FALLBACKS:
            try:
                return self.compiled_backward(batch)
            except torch._dynamo.exc.TorchDynamoException as error:
                self._fall_back(COMPILE_FALLBACKS[self.execution], f"compilation failed: {error}")
        return self.eager_backward(batch)

    def _capture_backward(self, batch: TrainBatch) -> None:
        # Existing graphs are recaptured below. Releasing them first frees their memory for the reference passes.
        # That includes the update graph, whose cuBLAS workspace some torch releases free with any other graph.
        batches = [graph.inputs[0] for graph in self.graphs.values()] + [batch]
        self.graphs.clear()
        self.update_graph = None
        torch.cuda.empty_cache()
        # Rounding alone changes which samples are drawn or mined, and dropout is random. A second eager pass, on
        # images perturbed by one gray level, measures the difference between two correct results.
        perturbed_batch = batch._replace(images=batch.images + torch.randn_like(batch.images) / 255)
        self._probe_backward(self._launch_backward, batch)
        expected = self._probe_backward(self._run_reference_backward, batch)
        perturbed_result = self._probe_backward(self._run_reference_backward, perturbed_batch)
        for static_batch in batches:
            self.graphs[_get_batch_shapes(static_batch)] = CapturedGraph(
                self._launch_backward, static_batch, shared_pool_graphs=self.graphs.values()
            )
        actual = self._probe_backward(self.graphs[_get_batch_shapes(batch)], batch)
        errors, noise = _compute_relative_errors(actual, expected), _compute_relative_errors(perturbed_result, expected)
        # Under fp16 the eager pass may overflow too, which makes the comparison inconclusive.
        if not ((errors <= TOLERANCE + 2 * noise) | ~noise.isfinite()).all():
            self._fall_back("eager", f"the graph's results differ from the eager results by {errors.max():.0%}")

    def _run_reference_backward(self, batch: TrainBatch) -> None:
        """Run the eager pass, in two microbatches if it checks a compiled pass, which needs about half the memory."""
        should_split = self.can_split_batch and self.execution in COMPILE_FALLBACKS and len(batch.images) > 1
        with disable_cudnn_benchmark(), HostSyncGuard():
            for microbatch in batch.split(2) if should_split else [batch]:
                self.eager_backward(microbatch)

    def _capture_update(self) -> None:
        self.update_graph = CapturedGraph(self.eager_update)

    def _probe_backward(self, backward: Callable[[TrainBatch], None], batch: TrainBatch) -> list[Tensor]:
        """Return what `backward(batch)` adds to `accumulators`, then restore them and all buffers."""
        saved_tensors = [tensor.clone() for tensor in self.mutated_tensors]
        torch._foreach_zero_(self.accumulators)
        try:
            backward(batch)
            return [accumulator.clone() for accumulator in self.accumulators]
        finally:
            for tensor, saved in zip(self.mutated_tensors, saved_tensors, strict=True):
                tensor.copy_(saved)

    def _try_capture(self, capture: Callable[[], None]) -> None:
        try:
            capture()
        except CaptureError as error:
            self._fall_back(CAPTURE_FALLBACKS[self.execution], f"CUDA graph capture failed: {error}")

    def _fall_back(self, execution: Execution, cause: str) -> None:
        self.warnings.append(f"Falling back from execution={self.execution} to {execution}: {cause.splitlines()[0]}")
        self.execution, self.graphs, self.update_graph = execution, {}, None


def _get_batch_shapes(batch: TrainBatch) -> tuple[torch.Size, ...]:
    return batch.images.shape, batch.targets.boxes.shape, batch.targets.ignore_regions.shape


def _compute_relative_errors(actual: list[Tensor], expected: list[Tensor]) -> Tensor:
    pairs = zip(actual, expected, strict=True)
    return torch.stack([(tensor - reference).norm() / reference.norm() for tensor, reference in pairs])
