import pytest

from detlab.tuning.trial_reports import MessageReport, ValidationReport, decode_report, encode_report

TUNE_KEYS = {"done": False, "training_iteration": 1, "config/epochs": 4}


def test_validation_report_encodes_as_flat_numbers():
    assert encode_report(ValidationReport(2, {"ap": 0.25, "ap50": 0.5})) == {
        "epoch": 2,
        "val/ap": 0.25,
        "val/ap50": 0.5,
    }


@pytest.mark.parametrize("report", [ValidationReport(2, {"ap": 0.25}), MessageReport("disk_full", "No space left.")])
def test_decode_report_ignores_keys_added_by_tune(report):
    assert decode_report(encode_report(report) | TUNE_KEYS) == report


def test_decode_report_returns_none_for_final_result():
    assert decode_report(TUNE_KEYS | {"done": True}) is None
