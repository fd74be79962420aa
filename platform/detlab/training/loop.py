"""The training loop. It consumes batches and yields events, and is independent of data loading and storage."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from detlab.errors import DivergedError
from detlab.metrics.scores import PRIMARY_METRIC
from detlab.models.training_record import TrainingRecord
from detlab.run_store.events import ProgressEvent, ValidationEvent, WarningEvent
from detlab.training.optimizer import Schedule
from detlab.training.step import TrainStep
from detlab.training.validation import Validator
from detlab.training.warning_collector import WarningCollector
from detlab_pipelines.stream.sampler import BatchSampler, ValidationEnd

MAX_LOG_INTERVAL = 20  # steps; reading the losses synchronizes the host with the device
ASYNC_SCORING_DEVICES = ("cuda",)  # device types that leave the CPU free to compute metrics during training


class LoopState(BaseModel):
    """The loop state that a checkpoint stores for resuming."""

    step: int = 0
    best: float | None = None  # for early stopping
    validations_since_best: int = 0
    finished: bool = False
    timed_steps: int = 0
    train_seconds: float = 0


@dataclass
class IntervalTimer:
    """The timing of the steps since the last progress event."""

    start_time: float = field(default_factory=time.perf_counter)
    num_steps: int = 0
    data_wait_seconds: float = 0


@dataclass
class Trainer:
    train_step: TrainStep
    sampler: BatchSampler
    validator: Validator
    state: LoopState
    get_step_files: Callable[[int], list[str]]
    record: TrainingRecord = field(default_factory=TrainingRecord)  # for checkpoints; empty except on rank 0
    # The score of the stored best checkpoint. After a restart it may be from a later step than `state`.
    checkpoint_score: float = -math.inf
    unscored_step: int | None = None
    # False while a validation is due or unscored: resuming from a checkpoint saved then would skip it.
    can_checkpoint: bool = True
    warnings: WarningCollector = field(init=False)

    def __post_init__(self) -> None:
        self.warnings = WarningCollector(self.train_step.dist_context, self.train_step.executor.warnings)

    def run(self, batches: Iterator[Any]) -> Iterator[ProgressEvent | ValidationEvent | WarningEvent]:
        """Train until `state.finished`, yielding events.

        `batches` follows `sampler` from `state.step`: training batches, and evaluation batches up to a `ValidationEnd`.
        """
        state, schedule = self.state, Schedule(self.train_step.config, self.sampler.num_steps)
        first_step = state.step
        reports, timer = [], IntervalTimer()
        while not state.finished:
            fetch_start_time = time.perf_counter()
            batch = next(batches)
            timer.data_wait_seconds += time.perf_counter() - fetch_start_time
            self._seed_dropout()
            reports.append(self.train_step(batch, schedule.get_lr(state.step), schedule.get_ema_rate(state.step)))
            state.step += 1
            timer.num_steps += 1
            should_validate = self.sampler.should_validate(state.step)
            if state.step == first_step + 1 and not should_validate:  # do not time startup and compilation
                reports[-1].cpu()  # synchronizes with the device
                timer = IntervalTimer()
            if should_validate or state.step % self.log_interval == 0:
                progress = self._build_progress_event(reports, timer, schedule.get_lr(state.step - 1))
                reports, timer = [], IntervalTimer()
                yield from self._emit_progress(progress, should_validate)
                if should_validate:
                    yield from self._run_validation(batches)
                    timer = IntervalTimer()

    def _seed_dropout(self) -> None:
        """Seed only the device's generator. Beside a GPU, the prefetch thread's custom transform uses the CPU's."""
        context = self.train_step.dist_context
        seed = np.random.SeedSequence([self.sampler.seed, self.state.step, context.rank_info.rank]).generate_state(1)
        set_seed = torch.cuda.manual_seed if context.device.type == "cuda" else torch.default_generator.manual_seed
        set_seed(int(seed[0]))

    def _emit_progress(
        self, progress: ProgressEvent, should_validate: bool
    ) -> Iterator[ProgressEvent | ValidationEvent | WarningEvent]:
        yield from self._gather_warnings()
        self.can_checkpoint = not should_validate and self.unscored_step is None
        yield progress
        if self.unscored_step is not None:
            self.can_checkpoint = True
            yield self._score_validation(self.unscored_step)

    def _gather_warnings(self) -> Iterator[WarningEvent]:
        self.can_checkpoint = False  # only rank 0 yields these events, so the caller must not run a collective for them
        for message in self.warnings.gather_messages():
            yield WarningEvent(message=message)

    def _run_validation(self, batches: Iterator[Any]) -> Iterator[ValidationEvent | WarningEvent]:
        self.train_step.sync_weights()
        self.validator.predict(takewhile(lambda item: not isinstance(item, ValidationEnd), batches))
        self.unscored_step = self.state.step
        if self.state.step == self.sampler.num_steps:  # no later report would include this validation's warnings
            yield from self._gather_warnings()
        # The GPU keeps training while the CPU scores. The result follows the next report, if an epoch has several.
        is_scoring_async = (
            self.train_step.dist_context.device.type in ASYNC_SCORING_DEVICES
            and self.sampler.steps_per_epoch > self.log_interval
        )
        if not is_scoring_async or self.state.step == self.sampler.num_steps:
            self.can_checkpoint = True
            yield self._score_validation(self.state.step)

    @property
    def log_interval(self) -> int:
        return max(1, min(MAX_LOG_INTERVAL, self.sampler.num_steps // 100))

    def _build_progress_event(self, reports: list[Tensor], timer: IntervalTimer, lr: float) -> ProgressEvent:
        means = self._summarize_reports(reports)
        seconds = time.perf_counter() - timer.start_time
        self.state.timed_steps += timer.num_steps
        self.state.train_seconds += seconds
        images_per_second = timer.num_steps * self.sampler.batch_size / seconds
        return ProgressEvent(
            step=self.state.step,
            lr=lr,
            images_per_second=images_per_second,
            data_wait=timer.data_wait_seconds / seconds,
            **means,
        )

    def _summarize_reports(self, reports: list[Tensor]) -> dict[str, Any]:
        """Return the mean loss, loss terms and gradient norm of `reports`.

        Every rank holds the same reports, so a non-finite value raises `DivergedError` on all ranks.
        """
        term_names = self.train_step.term_names
        rows = torch.stack(reports).cpu().numpy()  # a row per step: totals, divisors, gradient norm
        totals, divisors = (columns[:, : len(term_names)] for columns in np.split(rows[:, :-1], 2, axis=1))
        values, norms = totals / divisors.clip(min=1), rows[:, -1]
        if self.train_step.scaler.is_enabled():  # fp16 loss scaling overflows by design, and skips that step
            norms = np.nan_to_num(norms, posinf=0)
        if len(non_finite_indices := np.argwhere(~np.isfinite(np.column_stack([values, norms])))):
            row, column = non_finite_indices[0].tolist()
            step = self.state.step - len(reports) + row
            quantity = f"'{term_names[column]}' loss" if column < len(term_names) else "gradient"
            raise DivergedError(
                f"The {quantity} is not finite at step {step + 1}, on the images "
                f"{', '.join(self.get_step_files(step))}. Lower lr, or try precision=fp32."
            )
        terms = dict(zip(term_names, values.mean(axis=0).tolist(), strict=True))
        loss = sum(float(self.train_step.detector.get_loss_weight(name)) * value for name, value in terms.items())
        return {"loss": loss, "terms": terms, "gradient_norm": float(norms.mean())}

    def _score_validation(self, step: int) -> ValidationEvent:
        state, config = self.state, self.train_step.config
        scores = self.validator.get_scores()
        self.unscored_step = None
        primary_score = scores.metrics.get(PRIMARY_METRIC[config.metric], 0.0)
        improved = state.best is None or primary_score > state.best
        state.best = primary_score if improved else state.best
        state.validations_since_best = 0 if improved else state.validations_since_best + 1
        # A tie keeps the later checkpoint, which is the better trained while the score is still 0.
        is_best = primary_score >= self.checkpoint_score
        self.checkpoint_score = max(self.checkpoint_score, primary_score)
        state.finished = step == self.sampler.num_steps or state.validations_since_best >= (config.patience or math.inf)
        epoch = step // self.sampler.steps_per_epoch
        cost = {"gflops": self.validator.gflops} if self.validator.gflops is not None else {}
        return ValidationEvent(
            step=step, epoch=epoch, images=self.sampler.num_val_images, best=is_best, cost=cost, **vars(scores)
        )
