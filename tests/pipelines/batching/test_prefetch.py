import pytest
import torch

from detlab_pipelines.batching.prefetch import prefetch_batches
from tests.pipelines.batching.batches import build_batch, build_row


@pytest.mark.gpu
def test_prefetch_repeated_uses_one_stream():
    def iter_streams():
        yield torch.cuda.current_stream().cuda_stream

    assert len({stream for _ in range(40) for stream in prefetch_batches(iter_streams(), torch.device("cuda"))}) == 1


@pytest.mark.gpu
def test_prefetch_on_gpu_matches_cpu_batches():
    rows, gpu = [build_row(index, [(60, 20, 140, 100)]) for index in range(4)], torch.device("cuda")
    batches = list(prefetch_batches((build_batch(rows, epoch=epoch, device=gpu) for epoch in range(5)), gpu))
    assert len(batches) == 5
    for epoch, batch in enumerate(batches):
        expected = build_batch(rows, epoch=epoch)
        assert batch.targets.boxes.cpu().equal(expected.targets.boxes)
        torch.testing.assert_close(batch.images.cpu(), expected.images, rtol=0, atol=0.02)
