from detlab.tuning.trial_group import PROGRESS_INTERVAL_SECONDS
from tests.platform.tuning.scripted import CONFIG, make_trial_group, simulate_trial


def test_trial_group_prints_validation_only_after_progress_interval(tmp_path, capsys):
    group = make_trial_group(tmp_path)
    fast, slow = (
        group.add_trial(group.get_trial_directory(name), CONFIG.to_flat_dict(), {}) for name in ("fast", "slow")
    )
    simulate_trial(group, fast, 0.4)
    group.last_output_time -= PROGRESS_INTERVAL_SECONDS
    simulate_trial(group, slow, 0.8)
    assert capsys.readouterr().err.splitlines() == [
        "parent--fast  ap 0.400  finished",
        "parent--slow  ap 0.200  at epoch 1/4",
        "parent--slow  ap 0.800  finished",
    ]
