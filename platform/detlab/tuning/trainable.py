"""The Tune trainable, whose actor is reused across trials to keep its imports and compiled code."""

import gc
from collections.abc import Iterator
from concurrent.futures import wait
from typing import Any

import torch
import torch._dynamo  # otherwise the optimizer would import it after `gc.freeze`
from ray import tune

from detlab.config.resolver import parse_flat_config
from detlab.distributed import DistributedContext
from detlab.errors import INPUT_ERRORS, DiskFullError, TrainingError
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.run_store.directory import RunDirectory
from detlab.run_store.events import Event, ValidationEvent, WarningEvent
from detlab.runtime.resources import Allocation
from detlab.runtime.worker_group import WORKER_LOSS_ERRORS
from detlab.runtime.worker_setup import setup_device
from detlab.training.initial_weights import InitialWeights
from detlab.training.launcher import train_on_ray
from detlab.training.monitor import POLL_SECONDS, run_in_background
from detlab.training.worker import TrainJob, check_storage_access, run_training
from detlab.tuning.trial_reports import MessageReport, ValidationReport, encode_report
from detlab_pipelines.stream.ray_data import read_on_ray, start_reader_process

# A trial's Tune config is its flat training config and these two keys.
RUN_NAME_KEY = "run"
INITIAL_WEIGHTS_KEY = "initial_weights"


class TrialTrainable(tune.Trainable):
    """Trains the run named by `config[RUN_NAME_KEY]`. Each `step` continues to the next validation or warning.

    This uses the class API because Tune gives each function trial a new thread, and two seconds to clean up. A trial
    is never killed: it reads a stop request from its run directory, records its end and releases its resources.
    """

    def setup(  # type: ignore[override]
        self, config: dict[str, Any], parent: RunDirectory, stats: DatasetStats, allocation: Allocation, repeats: int
    ) -> None:
        self.parent, self.stats, self.allocation, self.repeats = parent, stats, allocation, repeats
        if allocation.workers == 1:
            start_reader_process()
        gc.freeze()  # so that garbage collection between trials skips the objects created by imports
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        settings = dict(new_config)
        run = self.parent.get_sibling(settings.pop(RUN_NAME_KEY))
        initial_weights = InitialWeights(**settings.pop(INITIAL_WEIGHTS_KEY))
        self.events = self._run_trial(run, settings, initial_weights)
        return True

    def step(self) -> dict[str, Any]:
        # Other errors, such as CUDA's, may corrupt the process. They propagate to Tune, which discards the actor.
        try:
            for event in self.events:
                if isinstance(event, ValidationEvent):
                    return encode_report(ValidationReport(event.epoch, event.metrics))
                if isinstance(event, WarningEvent):
                    return encode_report(MessageReport("warning", event.message))
        except DiskFullError as error:
            return encode_report(MessageReport("disk_full", str(error)))
        except (TrainingError, *INPUT_ERRORS) as error:
            return encode_report(MessageReport("error", str(error)))
        gc.collect()  # reference cycles would keep this model in device memory during the next trial
        torch.cuda.empty_cache()
        return {"done": True}

    def _count_concurrent_runs(self) -> int:
        """Return the maximum number of trials on one GPU, or without GPUs the number that may share a node's CPU."""
        runs, gpus = self.allocation.runs, self.allocation.gpus
        return min(runs, round(1 / gpus)) if gpus else runs

    def _run_trial(self, run: RunDirectory, config: dict[str, Any], initial_weights: InitialWeights) -> Iterator[Event]:
        check_storage_access(run)
        if (stop_request := run.read_stop_request()) and stop_request.status == "interrupted":
            return
        with run.record_failure(ignored_errors=WORKER_LOSS_ERRORS):  # a trial without an end event is restarted
            # This actor is the run's driver, so a config that cannot be fitted fails only its trial.
            spec = ModelSpec.from_dataset(parse_flat_config(config), self.stats)
            job = TrainJob(spec, self.stats, run, self.repeats, initial_weights, self._count_concurrent_runs())
            if self.allocation.workers == 1:
                yield from run_training(job, DistributedContext(setup_device(self.allocation)), read_on_ray)
                return
            reader = run.open_reader()
            reader.read()  # skips the events of earlier attempts
            future = run_in_background(lambda: train_on_ray(job, self.allocation))
            is_done = False
            while not is_done:
                is_done = bool(wait([future], POLL_SECONDS).done)
                yield from reader.read()
            future.result()
