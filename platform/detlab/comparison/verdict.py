"""The conclusion of a comparison and its caveats, as sentences."""

from detlab.comparison.results import ComparisonEntry, PairwiseDifference
from detlab_pipelines.findings import format_names
from detlab_pipelines.ground_truth import Split

MAX_NAMES = 4  # entries listed in one sentence


def format_verdict(
    entries: list[ComparisonEntry], pairs: list[PairwiseDifference], primary_metric: str, split: Split
) -> list[str]:
    """Return the conclusion, then its caveats. `entries` and `pairs` are sorted best first."""
    best, metric_name = entries[0], primary_metric.upper()
    score = f"{metric_name} {best.metrics[primary_metric]:.3f}"
    if not pairs:
        return [f"{best.name} scores {score}. There is no other entry to compare it with.", _describe_split(split)]
    best_pairs = [pair for pair in pairs if pair.a == best.name]
    runner_up_pair = best_pairs[0]
    significant = [pair.b for pair in best_pairs if pair.significant]
    not_significant = [pair.b for pair in best_pairs if not pair.significant]
    if not not_significant:
        others = significant[0] if len(significant) == 1 else "every other entry"
        all_have_seeds = all(len(entry.runs) > 1 for entry in entries)
        verb, coverage = ("is", "images and seeds") if all_have_seeds else ("scores", "images")
        conclusion = f"{best.name} {verb} best ({score}). Its lead over {others} is significant across {coverage}."
    else:
        others = format_names(not_significant, MAX_NAMES)
        if runner_up_pair.delta == 0:
            conclusion = f"No clear winner. {best.name} ({score}) is not significantly different from {others}."
        else:
            conclusion = (
                f"No clear winner. {best.name} ({score}) scores highest, but its lead over {others} is not significant."
            )
        conclusion += f" Its lead over {format_names(significant, MAX_NAMES)} is significant." if significant else ""
    correction = f", Bonferroni-corrected for {len(pairs):,} comparisons" if len(pairs) > 1 else ""
    sentences = [
        conclusion,
        f"The difference from {runner_up_pair.b} is {runner_up_pair.delta:.3f} {metric_name}, with a 95% confidence "
        f"interval of {runner_up_pair.low:.3f} to {runner_up_pair.high:.3f}{correction}.",
        _describe_seed_coverage(entries),
    ]
    if kinds := dict.fromkeys(kind for pair in best_pairs for kind in pair.confound_kinds):
        sentences.append(f"The comparison is not controlled. Confounds: {', '.join(kinds)}.")
    return [*sentences, _describe_split(split)]


def _describe_seed_coverage(entries: list[ComparisonEntry]) -> str:
    single_seed_names = [entry.name for entry in entries if len(entry.runs) == 1]
    if len(single_seed_names) == len(entries):
        return (
            "With one seed per entry, seed variance is not covered: the confidence intervals cover only the sampling "
            "of images, and retraining could change the ranking."
        )
    if single_seed_names:
        return (
            "The confidence intervals cover the sampling of images, "
            f"but seed variance is not covered for {format_names(single_seed_names, MAX_NAMES)}."
        )
    sentence = "The confidence intervals cover both the sampling of images and seed variance."
    if any(len(entry.runs) == 2 for entry in entries):
        sentence += " Two seeds estimate that variance poorly, so a third can narrow the intervals considerably."
    return sentence


def _describe_split(split: Split) -> str:
    if split == "test":
        return "The scores are on the test split, which was not used to select checkpoints or hyperparameters."
    return (
        "The scores are on val, which also selected each checkpoint and any tuned hyperparameters, "
        "so they are optimistically biased."
    )
