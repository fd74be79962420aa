"""`detlab demo`."""

import detlab
from detlab.cli.compare import print_comparison
from detlab.cli.options import JsonOption
from detlab.cli.output import console, print_result
from detlab.cli.tune import print_search


def demo(as_json: JsonOption = False) -> None:
    """Run the whole workflow on synthetic images, offline."""
    result = detlab.demo()

    def render() -> None:
        print_search(result.search)
        console.print()
        print_comparison(result.comparison)
        console.print("\nVisualized detections:", *result.pictures, sep="\n  ", soft_wrap=True)
        console.print("`detlab ui` shows every run in MLflow.")

    print_result(as_json, result, render)
