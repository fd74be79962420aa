"""Test every `detlab` command and Python example in the README and the manual, verbatim.

Networks, schedules and run counts are reduced. Commands that need a cluster, a bucket or a browser are only parsed.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import detlab
from detlab.cli.main import app
from detlab.config import resolver
from detlab.config.overrides import parse_overrides
from detlab_detectors.catalogue import CATALOGUE
from detlab_pipelines.synthetic import write_shapes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TINY_OVERRIDES = {"backbone": "test_resnet", "pretrained": False, "image_size": 64, "batch_size": 8, "epochs": 1}
# An option's last value counts.
REDUCED_RUN_OPTIONS = {"tune": ["--trials", "2", "--confirm", "0"], "study": ["--seeds", "1"]}
PARSE_ONLY_PATTERN = re.compile(
    r"^detlab (submit|jobs|ui|data download)\b|--address|--cluster|--workers|s3://|/shared|/mnt"
)
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_code_blocks(page):
    """Return (language, text) for each fenced code block of `page`."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def extract_commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [argv for argv in lines if argv[:1] == ["detlab"]]


def parse_command(command, argv):
    if hasattr(command, "commands"):
        return parse_command(command.commands[argv[0]], argv[1:])
    return command.make_context(command.name, argv)


@parametrize_pages
def test_commands_parse(page):
    for language, text in read_code_blocks(page):
        assert language == "sh" or not re.search("^detlab ", text, re.MULTILINE), (
            "commands outside an sh block are not tested"
        )
        for argv in extract_commands(text) if language == "sh" else ():
            parse_command(typer.main.get_command(app), argv[1:])


@parametrize_pages
def test_links_and_scripts_exist(page):
    text = page.read_text("utf-8")
    for script in re.findall(r"python (\S+\.py)", text):
        assert (ROOT / script).is_file()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_published_result_arguments_resolve_to_valid_configs():
    rows = re.findall(r"`(\S+) --recipe (\S+)(.*)` \|$", (ROOT / "docs/detectors.md").read_text("utf-8"), re.MULTILINE)
    assert {name for name, _, _ in rows} == set(CATALOGUE) - {"densebox", "unitbox"}
    for name, recipe, overrides in rows:
        config = resolver.resolve_config(name, recipe, settings=parse_overrides(overrides.split()))
        assert config.detector_name == name


@pytest.fixture(scope="module")
def working_directory(local_ray, tmp_path_factory):
    """Create the files and the run that the pages assume."""
    directory, validate_config = tmp_path_factory.mktemp("manual"), resolver._validate_settings

    def validate_tiny_config(detector, settings, origins):
        validate_config(detector, settings, origins)
        return validate_config(detector, settings | TINY_OVERRIDES, origins)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("DETLAB_HOME", str(directory / ".detlab"))
        # With the demo's seed, these val images would be training images of the demo's runs.
        data = write_shapes(directory / "my-dataset", train=16, val=8, test=8, seed=1)
        for file in (data / "annotations").iterdir():
            file.write_text(file.read_text().replace("disc", "cat").replace("diamond", "dog"))
        for name in ("bccd", "voc2007", "new-dataset"):
            (directory / name).symlink_to(data)
        shutil.copytree(data / "val", "photos")
        shutil.copy(data / "val/val_0.jpg", "photo.jpg")
        for name in (
            "cluster.yaml",
            "constraints.txt",
            "pyproject.toml",
            "README.md",
            "detectors",
            "pipelines",
            "platform",
        ):
            (directory / name).symlink_to(ROOT / name)
        # `--threshold best` needs a run with a true positive.
        detlab.train("fcos", data, name="my-run", settings=TINY_OVERRIDES | {"epochs": 40, "validate_every": 40})
        patch.setattr(resolver, "_validate_settings", validate_tiny_config)
        yield directory


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_commands_and_examples_run(working_directory):
    """Run the pages in the order of the README's table, since later pages use the runs of earlier ones."""
    order = re.findall(r"^\| \[.+\]\((docs/\w+\.md)\)", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert sorted(ROOT / name for name in order) == PAGES[1:]
    for page in [PAGES[0], *(ROOT / name for name in order)]:
        namespace = {}
        for language, text in read_code_blocks(page):
            if language == "python" and not re.search(r"detlab\.(submit|jobs|cluster)", text):
                exec(compile(text, page.name, "exec"), namespace)
            for argv in extract_commands(text) if language == "sh" else ():
                if not PARSE_ONLY_PATTERN.search(line := shlex.join(argv)):
                    result = CliRunner().invoke(
                        app, argv[1:] + REDUCED_RUN_OPTIONS.get(argv[1], []), catch_exceptions=False
                    )
                    assert result.exit_code == 0, f"{page.name}: {line}\n{result.output}"
