"""The inputs of `predict`: image files and their frames, or one split of a shard directory."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow as pa

from detlab.errors import UsageError
from detlab.inference.image_rows import NUM_READER_THREADS, ROW_SCHEMA, read_image_rows
from detlab.outputs import RECORDS_DIRECTORY
from detlab_pipelines.findings import escape_unprintable
from detlab_pipelines.formats.listing import list_directory
from detlab_pipelines.ground_truth import GroundTruth, SourceId, Split
from detlab_pipelines.image_formats import SUFFIXES_BY_FORMAT
from detlab_pipelines.images import ImageError, count_frames
from detlab_pipelines.shards.dataset import Dataset, is_shard_directory
from detlab_pipelines.storage import StoragePath
from detlab_pipelines.stream.sampler import EvalWindow, split_eval_windows

NUM_SIZE_SAMPLES = 100  # files whose mean size stands for all
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv", ".flv", ".3gp")

ImagePaths = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class FileImages:
    paths: list[str]  # absolute; a file with several frames is repeated for each
    frames: dict[int, int] = field(default_factory=dict)  # the frame index, by index into `paths`, for those files
    skipped: list[str] = field(default_factory=list)  # one message per file that may hold images, with the cause
    ignored: list[str] = field(default_factory=list)  # paths of annotation files and hidden files

    def __len__(self) -> int:
        return len(self.paths)

    def split_windows(self) -> list[EvalWindow]:
        sample, total_bytes = self.paths[:: max(1, len(self) // NUM_SIZE_SAMPLES)], 0
        for path in sample:
            with suppress(OSError):  # `read` reports it
                total_bytes += Path(path).stat().st_size
        return split_eval_windows(slice(0, len(self)), total_bytes // max(1, len(sample)))

    def read(self, start: int, stop: int) -> pa.Table:
        paths = self.paths[start:stop]
        return read_image_rows(paths, start, [self.frames.get(start + offset) for offset in range(len(paths))])

    def get_ids_and_files(self) -> tuple[Sequence[SourceId], list[str]]:
        """Return the image ids and paths. The ids are the first unique choice of: integer stems, stems, paths.

        The id of a frame after the first ends in its index, as in `clip#1`.
        """
        files = [escape_unprintable(path) for path in self.paths]
        suffixes = [f"#{frame}" if (frame := self.frames.get(index)) else "" for index in range(len(files))]
        stems = [PurePosixPath(file).stem + suffix for file, suffix in zip(files, suffixes, strict=True)]
        integer_stems = [int(stem) for stem in stems if stem.isascii() and stem.isdecimal() and len(stem) < 16]
        paths = [file + suffix for file, suffix in zip(files, suffixes, strict=True)]
        candidates: list[Sequence[SourceId]] = [integer_stems, stems]
        return next((ids for ids in candidates if len(set(ids)) == len(files)), paths), files


@dataclass(frozen=True)
class ShardImages:
    dataset: Dataset
    split: Split

    def __len__(self) -> int:
        return sum(shard.rows for shard in self.dataset.get_shards(self.split))

    def split_windows(self) -> list[EvalWindow]:
        return split_eval_windows(slice(0, len(self)), self.dataset.estimate_image_bytes(self.split))

    def read(self, start: int, stop: int) -> pa.Table:
        rows, nulls = self.dataset.read(self.split, np.arange(start, stop)), pa.nulls(stop - start, pa.string())
        return rows.append_column("error", nulls).append_column("loss", nulls).select(ROW_SCHEMA.names)

    def get_ids_and_files(self) -> tuple[Sequence[SourceId], list[str]]:
        ground_truth = GroundTruth.from_table(self.dataset.read_ground_truth_table(self.split))
        return ground_truth.image_ids, ground_truth.files


ImageSource = FileImages | ShardImages


def open_images(
    inputs: ImagePaths, split: Split | None, previous_outputs: Collection[Path] = (), follow_links: bool = False
) -> ImageSource:
    """Open `inputs`: image files and directories, or one shard directory, whose `split` defaults to val.

    Directories are searched recursively. `previous_outputs` are about to be replaced, so they are not inputs.
    """
    names = [inputs] if isinstance(inputs, str | Path) else list(inputs)
    if not names:
        raise UsageError("No images were given. Pass at least one image file or directory.")
    if shard_directories := [path for path in map(StoragePath.from_uri, names) if is_shard_directory(path)]:
        if len(names) > 1:
            raise UsageError(
                f"The shard directory {shard_directories[0]} cannot be mixed with other inputs. Pass it alone."
            )
        return ShardImages(Dataset.open(shard_directories[0]), split or "val")
    if split:
        raise UsageError(
            f"--split {split} requires a shard directory, but the inputs are image files. "
            "Run `detlab data prepare` to convert a dataset to shards."
        )
    return _list_file_images(names, {path.resolve() for path in previous_outputs}, follow_links)


def _list_file_images(names: list[str | Path], previous_outputs: set[Path], follow_links: bool) -> FileImages:
    output_names = {path.name for path in previous_outputs}

    def is_previous_output(file: str) -> bool:
        return (path := Path(file)).name in output_names and path.resolve() in previous_outputs

    is_image_by_file: dict[str, bool] = {}  # False if the name does not say
    causes: dict[str, str] = {}
    ignored: list[str] = []
    for name in names:
        if "://" not in str(name) and (path := Path(name).expanduser().absolute()).is_file():
            if is_previous_output(str(path)):
                raise UsageError(f"The input {name} is an earlier output in --out, which would be replaced.")
            is_image_by_file[str(path)] = True
            continue
        listing = list_directory(name, follow_links)
        is_image_by_file |= dict.fromkeys(listing.images.values(), True)
        is_image_by_file = dict.fromkeys(listing.other_files.values(), False) | is_image_by_file
        causes |= dict.fromkeys(listing.external_links, f"is a symbolic link that leaves {name}. See --follow-links")
        causes |= {file: cause for file, cause in listing.skipped.items() if not Path(file).name.startswith(".")}
        ignored += [*listing.annotations.values(), *(file for file in listing.skipped if file not in causes)]

    files = [file for file in is_image_by_file if not is_previous_output(file)]
    paths: list[str] = []
    frames: dict[int, int] = {}
    for file, frame_count in zip(files, _count_frames_of_files(files), strict=True):
        if not frame_count and file.lower().endswith(VIDEO_SUFFIXES):
            causes[file] = "is a video, which is not supported. Extract its frames as images"
        elif not (frame_count or is_image_by_file[file]):
            causes[file] = "is not an image in a known format"
        else:
            frames |= {len(paths) + frame: frame for frame in range(frame_count) if frame_count > 1}
            paths += [file] * max(1, frame_count)  # reading reports the cause for a damaged image
    skipped = [escape_unprintable(f"{file} {cause}") for file, cause in sorted(causes.items())]
    if not paths:
        cause = f" {skipped[0]}." if skipped else ""
        raise UsageError(f"There are no images in {', '.join(map(str, names))}.{cause}")
    ignored = [file for file in ignored if not (Path(file).name == RECORDS_DIRECTORY or is_previous_output(file))]
    return FileImages(paths, frames, skipped, sorted(set(map(escape_unprintable, ignored))))


def _count_frames_of_files(files: list[str]) -> list[int]:
    """Return each file's number of frames, or 0 if it is not an image. JPEG files have one, and are not opened."""

    def count_file_frames(file: str) -> int:
        try:
            return count_frames(Path(file))
        except ImageError:
            return 0

    unknown_files = [file for file in files if not file.lower().endswith(SUFFIXES_BY_FORMAT["JPEG"])]
    with ThreadPoolExecutor(NUM_READER_THREADS) as executor:
        frame_counts = dict(zip(unknown_files, executor.map(count_file_frames, unknown_files), strict=True))
    return [frame_counts.get(file, 1) for file in files]
