"""Monitoring a run from the driver: printing new events, and turning Ctrl-C or SIGTERM into a graceful stop."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from detlab.config.schema import TrainConfig
from detlab.console import print_status, progress_bar
from detlab.run_store.directory import RunDirectory
from detlab.run_store.events import EndEvent, ProgressEvent, StartEvent, ValidationEvent, WarningEvent

POLL_SECONDS = 0.2
INTERRUPTS = (KeyboardInterrupt, SystemExit)  # in a script without a SIGTERM handler, Ray's handler raises SystemExit
SHUTDOWN_TIMEOUT_SECONDS = 10.0  # for Ray to release the workers, which it never does if the signal killed Ray too


def run_in_background(function: Callable[[], object]) -> Future[object]:
    """Run `function` on a daemon thread, so that Ray does not handle Ctrl-C and a second Ctrl-C exits immediately."""
    future: Future[object] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


def remove_native_sigterm_handler() -> None:
    """Leave SIGTERM to its Python handler. `ray.init` adds a native one that aborts before a checkpoint is saved."""
    if callable(handler := signal.getsignal(signal.SIGTERM)) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def monitor_run(run: RunDirectory, train: Callable[[], None], config: TrainConfig) -> None:
    """Call `train` in the background and print the events of `run` until it returns. An interrupt stops it."""
    remove_native_sigterm_handler()
    with progress_bar(run.read_info().name, "images") as update_bar:
        printer = _EventPrinter(run, config, update_bar)
        future = run_in_background(train)
        try:
            while not wait([future], POLL_SECONDS).done:
                printer.print_new_events()
        except INTERRUPTS:
            if printer.has_started:  # otherwise there is nothing to save
                run.request_stop("interrupted")
                print_status("Saving a checkpoint. Press Ctrl-C again to stop without one.")
                while not (printer.has_ended or wait([future], POLL_SECONDS).done):
                    printer.print_new_events()
                if wait([future], SHUTDOWN_TIMEOUT_SECONDS).done:
                    future.result()
            raise
        finally:
            printer.print_new_events()
    future.result()


class _EventPrinter:
    """Prints the events that are appended to the event log after construction."""

    def __init__(self, run: RunDirectory, config: TrainConfig, update_bar: Callable[[int, int], None]) -> None:
        self.run, self.config, self.update_bar = run, config, update_bar
        self.reader = run.open_reader()
        self.reader.read()
        self.has_started = self.has_ended = False
        self.total_images = 0
        self.loss: float | None = None
        self.notes: set[str] = set()

    def print_new_events(self) -> None:
        for event in self.reader.read():
            match event:
                case StartEvent():
                    self.has_started = True
                    self.total_images = event.steps * self.config.batch_size
                    self.update_bar(event.step * self.config.batch_size, self.total_images)
                    print_status(_format_start_event(self.run, event))
                    self._print_new_notes(event.notes)
                case ProgressEvent():
                    self.loss = event.loss
                    self.update_bar(event.step * self.config.batch_size, self.total_images)
                case ValidationEvent():
                    print_status(_format_validation_event(event, self.config.epochs, self.loss))
                    self._print_new_notes(event.notes)
                case WarningEvent():
                    print_status(event.message, "yellow")
                case EndEvent():
                    self.has_ended = True

    def _print_new_notes(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self.notes:
                self.notes.add(note)
                print_status(f"Note: {note}", "yellow")


def _format_start_event(run: RunDirectory, event: StartEvent) -> str:
    metadata, config = event.facts, event.config
    workers = f"{metadata['workers']} x " if metadata["workers"] > 1 else ""
    resumed = f", resuming from step {event.step:,}" if event.step else ""
    parameters = f"{metadata['parameters'] / 1e6:.1f}M parameters"
    return (
        f"{run.name}: {config['detector.name']} on {config['backbone']} ({parameters}) "
        f"at {metadata['canvases']}, {event.steps:,} steps{resumed}\n"
        f"{workers}{metadata['hardware']}, {metadata['precision']}, "
        f"{metadata['execution']} ({metadata['execution_reason']})"
    )


def _format_validation_event(event: ValidationEvent, epochs: int, loss: float | None) -> str:
    metrics = {"loss": loss} | {name: event.metrics.get(name) for name in ("ap", "ap50")}
    metrics_text = "  ".join(f"{name} {value:.3f}" for name, value in metrics.items() if value is not None)
    return f"epoch {event.epoch:>{len(str(epochs))}}/{epochs}  {metrics_text}{'  best' if event.best else ''}"
