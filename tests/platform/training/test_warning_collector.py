from detlab.run_store.events import WarningEvent
from detlab_pipelines.batching import eval_batcher, train_batcher
from detlab_pipelines.batching.large_images import decode_for_scales
from tests.platform.runs import iter_training_events, make_train_job


def test_decoder_fallback_in_every_batch_is_reported_once(shards, monkeypatch):
    def make_fallback_decoder(message):
        def decode_and_report(encoded, sizes, scales, device, on_fallback):
            on_fallback(message)
            return decode_for_scales(encoded, sizes, scales, device, on_fallback)

        return decode_and_report

    monkeypatch.setattr(train_batcher, "decode_for_scales", make_fallback_decoder("in every training batch"))
    monkeypatch.setattr(eval_batcher, "decode_for_scales", make_fallback_decoder("in the last validation"))
    job = make_train_job(shards, "decoder-fallback", epochs=1, image_size=64)
    assert list(iter_training_events(job))[-1].status == "finished"
    messages = [event.message for event in job.run.open_reader().read() if isinstance(event, WarningEvent)]
    assert messages == ["in every training batch", "in the last validation"]
