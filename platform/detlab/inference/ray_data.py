"""Distributed inference as one Ray Data execution: tasks read and validate images, and actors run the detector."""

import pickle
from collections.abc import Iterator

import pyarrow as pa
import ray.data

from detlab.inference.engine import InferenceEngine
from detlab.inference.inputs import ImageSource
from detlab.inference.loading import TrainedModel, restore_detector
from detlab.inference.local import WindowPredictions, predict_rows
from detlab.models.spec import ModelSpec
from detlab.runtime.resources import Allocation, allocate_resources, list_cluster_nodes
from detlab.runtime.session import open_ray_session
from detlab.runtime.worker_setup import setup_device
from detlab_pipelines.stream.ray_data import READ_AHEAD_BYTES

READERS_PER_GPU = 2


class _InferenceActor:
    def __init__(
        self, spec: ModelSpec, weights_refs: list[ray.ObjectRef], allocation: Allocation, batch_size: int | None
    ) -> None:
        detector = restore_detector(spec, ray.get(weights_refs[0]), setup_device(allocation))
        self.engine = InferenceEngine(spec, detector, batch_size)

    def __call__(self, rows: pa.Table) -> pa.Table:
        return pa.table({"window": [pickle.dumps(predict_rows(self.engine, rows))]})


def predict_on_ray(
    model: TrainedModel, images: ImageSource, workers: int | None, batch_size: int | None
) -> Iterator[WindowPredictions]:
    """Yield the predictions of each window of `images`, in arbitrary order. `workers` defaults to one per GPU."""
    with open_ray_session():
        allocation = allocate_resources(list_cluster_nodes(), workers)
        windows = images.split_windows()
        num_actors = min(allocation.workers, len(windows))
        images_ref = ray.put(images)

        def read_window(bounds: pa.Table) -> pa.Table:
            return ray.get(images_ref).read(bounds["start"][0].as_py(), bounds["stop"][0].as_py())

        window_bounds = ray.data.from_items(
            [{"start": start, "stop": stop} for start, stop in windows], override_num_blocks=len(windows)
        )
        context = window_bounds.context
        context.enable_progress_bars = False
        context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
            object_store_memory=2 * num_actors * READ_AHEAD_BYTES
        )
        # Read tasks request no CPU, so the actors that wait for them cannot starve them.
        readers = ray.data.TaskPoolStrategy(size=num_actors * (READERS_PER_GPU if allocation.gpus else 1))
        rows = window_bounds.map_batches(
            read_window, batch_size=None, batch_format="pyarrow", num_cpus=0, compute=readers
        )
        results = rows.map_batches(
            _InferenceActor,
            batch_size=windows[0].stop,
            batch_format="pyarrow",
            fn_constructor_args=(model.spec, [ray.put(model.detector.state_dict())], allocation, batch_size),
            compute=ray.data.ActorPoolStrategy(size=num_actors),
            num_cpus=allocation.cpus,
            num_gpus=allocation.gpus,
        )
        for row in results.iter_rows():
            yield pickle.loads(row["window"])
