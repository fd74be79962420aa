"""Each fallback of the step executor, on a CPU, with the compiler and CUDA graphs replaced by ones that can fail."""

from dataclasses import dataclass, field

import pytest
import torch

from detlab.models.cuda_graphs import CaptureError
from detlab.training import execution
from tests.detectors.cases import build_small_detector
from tests.platform.training.test_step import make_batch, make_train_step

SQUARE_BATCH = make_batch(1)._replace(images=make_batch(1).images[..., :64])
BATCHES = [make_batch(0), SQUARE_BATCH, make_batch(2)]
COMPILE_FAILURE = "compilation failed: no compiler"
MISMATCH_FAILURE = "the graph's results differ from the eager results by 100%"
CAPTURE_FAILURE = "CUDA graph capture failed: not capturable"


@dataclass
class FaultInjector:
    names: set = field(default_factory=set)
    replay_count: int = 0
    compiled_call_count: int = 0


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    """These tensors are too small for threads, which are many times slower on a busy machine."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def faults(monkeypatch):
    faults = FaultInjector()

    class EagerGraph:
        """A fake CUDA graph, which also runs nothing during capture."""

        def __init__(self, function, *inputs, shared_pool_graphs=()):
            self.function, self.inputs = function, inputs
            name = f"capture width {inputs[0].images.shape[-1]}" if inputs else "capture update"
            if name in faults.names:
                raise CaptureError("not capturable\nstack trace")

        def __call__(self, *inputs):
            faults.replay_count += 1
            for _ in range(2 if inputs and "wrong replay" in faults.names else 1):
                self.function(*inputs)

    def compile_loss(loss_fn):
        def run_compiled(*arguments):
            if "compile" in faults.names:
                raise torch._dynamo.exc.TorchDynamoException("no compiler\nstack trace")
            faults.compiled_call_count += 1
            return loss_fn(*arguments)

        return run_compiled

    monkeypatch.setattr(execution, "CapturedGraph", EagerGraph)
    monkeypatch.setattr(execution, "_compile_loss", compile_loss)
    return faults


def build_step(mode):
    """Build a step with unfrozen BatchNorm, so that a probe pass that is not undone changes its state."""
    return make_train_step(execution=mode, detector=build_small_detector("fcos", canvas=(64, 96)))


def run_steps(step):
    return [step(batch, 0.001, 0.5) for batch in BATCHES], step.state_dict(), step.ema_model.state_dict()


@pytest.fixture(scope="module")
def eager_results():
    return run_steps(build_step("eager"))


@pytest.mark.parametrize(
    ("requested", "fault_names", "expected_fallbacks"),
    [
        ("captured", [], []),
        ("compiled", ["compile"], [("eager", COMPILE_FAILURE)]),
        ("captured", ["compile"], [("replayed", COMPILE_FAILURE)]),
        ("replayed", ["capture width 96"], [("eager", CAPTURE_FAILURE)]),
        ("captured", ["capture width 96"], [("compiled", CAPTURE_FAILURE)]),
        ("captured", ["capture width 64"], [("compiled", CAPTURE_FAILURE)]),
        ("replayed", ["capture update"], [("eager", CAPTURE_FAILURE)]),
        ("captured", ["capture update"], [("compiled", CAPTURE_FAILURE)]),
        ("captured", ["compile", "capture width 96"], [("replayed", COMPILE_FAILURE), ("eager", CAPTURE_FAILURE)]),
        ("replayed", ["wrong replay"], [("eager", MISMATCH_FAILURE)]),
        ("captured", ["wrong replay"], [("eager", MISMATCH_FAILURE)]),
    ],
)
def test_executor_fallback_warns_and_matches_eager(faults, eager_results, requested, fault_names, expected_fallbacks):
    faults.names.update(fault_names)
    step = build_step(requested)
    torch.testing.assert_close(run_steps(step), eager_results, rtol=1e-3, atol=1e-4)
    modes = [requested, *(mode for mode, _ in expected_fallbacks)]
    assert step.executor.execution == modes[-1]
    assert step.executor.warnings == [
        f"Falling back from execution={previous} to {mode}: {cause}"
        for previous, (mode, cause) in zip(modes, expected_fallbacks, strict=False)
    ]

    faults.replay_count = faults.compiled_call_count = 0
    step(BATCHES[0], 0.001, 0.5)
    expected_counts = {"captured": (2, 1), "replayed": (2, 0), "compiled": (0, 1), "eager": (0, 0)}
    assert (faults.replay_count, faults.compiled_call_count) == expected_counts[modes[-1]]


def test_executor_host_to_device_copy_falls_back_before_capture(faults, eager_results):
    def copy_to_device(*_):
        torch.zeros(1).to("meta")

    step = build_step("replayed")
    step.detector.register_forward_hook(copy_to_device)
    torch.testing.assert_close(run_steps(step), eager_results, rtol=1e-3, atol=1e-4)
    cause = "CUDA graph capture failed: aten._to_copy.default makes the host wait for the GPU"
    assert (step.executor.warnings, faults.replay_count) == (
        [f"Falling back from execution=replayed to eager: {cause}"],
        0,
    )


def test_executor_overflow_in_eager_reference_keeps_graph(faults):
    step = build_step("replayed")
    step.scaler = torch.amp.GradScaler("cpu", init_scale=torch.inf)
    initial_weights = step.ema_sources[0].clone()
    step(BATCHES[0], 0.001, 0.5)
    assert (step.executor.execution, step.executor.warnings, len(step.executor.graphs)) == ("replayed", [], 1)
    assert step.ema_sources[0].equal(initial_weights)
