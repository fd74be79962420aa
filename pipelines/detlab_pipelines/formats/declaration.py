"""Dataset declarations: Ultralytics' data.yaml and Darknet's obj.data, with their paths resolved on this machine."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from detlab_pipelines.errors import FileError
from detlab_pipelines.formats.files import is_empty_file, read_head, read_text, read_yaml_text, split_lines
from detlab_pipelines.ground_truth import Split
from detlab_pipelines.safe_yaml import parse_yaml

DECLARATION_SUFFIXES = (".yaml", ".yml", ".data")
CONVENTIONAL_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml", "obj.data")

# Keys in order of precedence. CVAT writes its subsets' names, such as `Validation`.
_SPLIT_KEYS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_SPLIT_BY_KEY = {key: split for split, keys in _SPLIT_KEYS.items() for key in keys}
_YAML_NULLS = ("", "~", "null", "Null", "NULL", "None")
_CLASS_LIST_SUFFIXES = (".names", ".txt", ".labels", ".list")


@dataclass(frozen=True)
class DeclaredEntry:
    """One directory or image list of a split."""

    split: Split
    key: str
    text: str  # the path as written
    path: Path | None  # None if it does not exist
    is_respelled: bool = False  # found with another letter case or split name, as val/ for valid/


@dataclass(frozen=True)
class Declaration:
    path: Path
    root: Path  # the directory that relative entries start from
    entries: tuple[DeclaredEntry, ...] = ()
    class_names: dict[int, str] | None = None
    class_list_path: Path | None = None  # the file that an obj.data names
    keypoint_shape: tuple[int, int] | None = None  # keypoint count, values per keypoint
    error: str | None = None  # raised only on use, because an unrelated file may be invalid

    @property
    def is_darknet(self) -> bool:
        return self.path.suffix.lower() == ".data"

    def raise_for_error(self) -> None:
        if self.error:
            raise FileError(self.path, self.error)


def read_declaration(path: Path) -> Declaration | None:
    """Return the declaration in `path`, or None if the file has another purpose."""
    declaration = Declaration(path, path.parent)
    try:
        if path.name.lower() in CONVENTIONAL_NAMES and is_empty_file(str(path)):
            raise FileError(path, "is empty. Restore it, or remove it.")
        fields = _parse_darknet_fields(path) if declaration.is_darknet else _parse_yaml_fields(path)
        root, entries = _resolve_entries(path.parent, fields)
        if "names" not in fields and not any(entry.path for entry in entries):
            return None
        declaration = replace(declaration, root=root, entries=entries)
        if declaration.is_darknet:
            return _add_darknet_classes(declaration, fields.get("names", ""))
        return replace(
            declaration,
            class_names=_parse_class_names(fields, path),
            keypoint_shape=_parse_keypoint_shape(fields.get("kpt_shape"), path),
        )
    except FileError as error:
        return replace(declaration, error=error.cause if error.file == str(path) else str(error))


def read_class_list(path: str) -> dict[int, str]:
    return dict(enumerate(split_lines(read_text(path))))


def resolve_image_list(list_path: Path, declaration: Declaration) -> dict[str, str | None]:
    """Map each line of `list_path` to a full path, or to None if its directory is not on this machine.

    Ultralytics and Darknet resolve most lines against their working directory, so each plausible one is tried.
    """
    lines = dict.fromkeys(split_lines(read_text(str(list_path))))
    lines_by_directory: dict[str, dict[str, str]] = defaultdict(dict)
    for line in lines:
        directory, separator, name = line.strip('"').replace("\\", "/").rpartition("/")
        lines_by_directory[directory + separator][line] = name
    bases = [declaration.root, list_path.parent, declaration.path.parent, *declaration.path.parent.parents]
    for directory, names in lines_by_directory.items():
        local_bases = [list_path.parent, declaration.root] if directory.startswith("./") else bases[:3]
        candidates = [
            *(_join_path(base, directory) for base in local_bases),
            *(_join_path(base, suffix) for suffix in _list_path_suffixes(directory) for base in local_bases),
            *(_join_path(base, directory) for base in bases[3:]),
        ]
        for candidate in filter(Path.is_dir, candidates):
            if any((candidate / name).is_file() for name in names.values()):
                lines |= {line: f"{candidate}/{name}" for line, name in names.items()}
                break
    return lines


def list_label_directories(image_directory: str, is_darknet: bool) -> list[str]:
    """Return the directories that may hold the labels of `image_directory`, in order of precedence."""
    replaced = [
        "/labels/".join(f"{image_directory}/".rsplit(component, 1))[:-1]
        for component in ("/images/", "/JPEGImages/")
        if component in f"{image_directory}/"
    ]
    return [image_directory, *replaced] if is_darknet else [*replaced, image_directory]


def _parse_yaml_fields(path: Path) -> dict[str, Any]:
    if not re.search(r"""\b(names|train)["']?\s*:""", read_head(str(path), 2**20)):
        return {}
    try:
        document = parse_yaml(read_yaml_text(str(path)), yaml.BaseLoader)  # keeps a class named "no" a string
    except yaml.YAMLError as error:
        raise FileError(path, f"is not valid YAML: {error}") from error
    items = document.items() if isinstance(document, dict) else ()
    return {key.lower(): value for key, value in items if value not in _YAML_NULLS}


def _parse_darknet_fields(path: Path) -> dict[str, Any]:
    if not re.search(r"(?m)^\s*(names|train)\s*=", read_head(str(path), 2**16).replace("\r", "\n")):
        return {}
    pairs = (line.partition("=") for line in split_lines(read_text(str(path))) if line[0] not in "#;")
    return {key.strip().lower(): value.strip() for key, _, value in pairs if value.strip()}


def _parse_class_names(fields: dict[str, Any], path: Path) -> dict[int, str] | None:
    if (names := fields.get("names")) is None:
        return None
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    if isinstance(names, str) or not all(str(id).isdecimal() and isinstance(text, str) for id, text in pairs):
        raise FileError(path, "must define `names` as a list, or as a map from class ids to names")
    if fields.get("nc", str(len(pairs))) != str(len(pairs)):
        raise FileError(path, f"has `nc: {fields['nc']}` but {len(pairs)} `names`. Correct one of them.")
    return {int(id): text.strip() for id, text in pairs if text.strip()}


def _parse_keypoint_shape(shape: Any, path: Path) -> tuple[int, int] | None:
    match shape:
        case None:
            return None
        case [str(count), "2" | "3" as dimensions] if count.isdecimal():
            return int(count), int(dimensions)
    raise FileError(path, f"must define `kpt_shape` as [keypoint count, 2 or 3], got {shape!r:.80}")


def _add_darknet_classes(declaration: Declaration, text: str) -> Declaration:
    if not text:
        return declaration
    directory = declaration.path.parent
    candidates = [_join_path(directory, suffix) for suffix in [text, *_list_path_suffixes(text)]]
    path = next(filter(Path.is_file, [*candidates, _join_path(declaration.root, text)]), None)
    if path is None or path.suffix.lower() not in _CLASS_LIST_SUFFIXES:
        raise FileError(declaration.path, f"has `names = {text}`, which is not an existing .names or .txt file")
    return replace(declaration, class_names=read_class_list(str(path)), class_list_path=path)


def _resolve_entries(directory: Path, fields: dict[str, Any]) -> tuple[Path, tuple[DeclaredEntry, ...]]:
    """Return the dataset root and the entries of the declaration in `directory` that has `fields`."""
    entries = []
    for split, keys in _SPLIT_KEYS.items():
        for key in [key for key in keys if key in fields][:1]:
            texts = fields[key] if isinstance(fields[key], list) else [fields[key]]
            entries += [DeclaredEntry(split, key, text.strip(), None) for text in texts if isinstance(text, str)]
    declared_root = fields["path"] if isinstance(fields.get("path"), str) else ""
    # Ultralytics resolves a relative `path` against its working directory or its datasets directory.
    primary_roots = [directory, directory.resolve(), directory / "datasets"] if declared_root else []
    primary_roots = [*(_join_path(base, declared_root) for base in primary_roots), directory]
    distant_roots = [
        _join_path(base, suffix)
        for suffix in [declared_root, *_list_path_suffixes(declared_root)]
        for ancestor in [directory, *directory.parents]
        for base in ([ancestor, ancestor / "datasets"] if suffix == declared_root != "" else [ancestor])
    ]
    for root in dict.fromkeys(primary_roots + distant_roots):
        located = _locate_entries(entries, root, allows_moved=root in primary_roots)
        if any(entry.path and entry.path != Path(entry.text).expanduser() for entry in located):
            return root, located
    return directory, _locate_entries(entries, directory, allows_moved=True)


def _locate_entries(entries: list[DeclaredEntry], root: Path, allows_moved: bool) -> tuple[DeclaredEntry, ...]:
    """Locate `entries` under `root`. With `allows_moved`, drop leading directories that only another machine has."""
    has_exact_relative_entry = any(
        _is_plain_relative(entry.text) and _join_path(root, entry.text).exists() for entry in entries
    )
    located = []
    for entry in entries:
        texts = [entry.text]
        if allows_moved and not (has_exact_relative_entry and _is_plain_relative(entry.text)):
            texts += _list_path_suffixes(entry.text)  # includes Ultralytics' rule for Roboflow's ../train/images
        path = next(filter(Path.exists, (_join_path(root, text) for text in texts)), None)
        if path is None and allows_moved:
            path = next(filter(None, (_find_respelled_path(root, text) for text in texts)), None)
            entry = replace(entry, is_respelled=path is not None)
        located.append(replace(entry, path=path))
    # Entries that differ as written must not collapse into one directory.
    text_counts = Counter(path for path, _ in {(entry.path, entry.text) for entry in located})
    return tuple(
        entry
        if text_counts[entry.path] == 1 or entry.path == _join_path(root, entry.text)
        else replace(entry, path=None)
        for entry in located
    )


def _is_plain_relative(text: str) -> bool:
    return not re.match(r"[/\\~]|\.\.[/\\]|[A-Za-z]:", text)


def _split_path(text: str) -> list[str]:
    return [component for component in re.split(r"[/\\]", text) if component not in ("", ".")]


def _list_path_suffixes(text: str) -> list[str]:
    """Return `text` without its leading directories, longest first. valid/images never shortens to images."""
    components = _split_path(text)
    return [
        "/".join(components[start:])
        for start in range(1, len(components))
        if components[start - 1].lower() not in _SPLIT_BY_KEY
    ]


def _join_path(base: Path, text: str) -> Path:
    """Return `base / text`, normalized. If `base` is reached through a link, a path under it keeps that spelling."""
    path = Path(os.path.normpath(base / os.path.expanduser(text.replace("\\", "/"))))  # noqa: PTH111 (never raises)
    if not path.is_relative_to(base) and path.is_relative_to(real_base := base.resolve()):
        return base / path.relative_to(real_base)
    return path


def _find_respelled_path(root: Path, text: str) -> Path | None:
    def normalize_name(name: str) -> str:
        return _SPLIT_BY_KEY.get(name.casefold(), name.casefold())

    path = root
    for component in _split_path(text):
        children: Iterable[Path] = path.glob("*") if path.is_dir() else ()
        matches = [child for child in children if normalize_name(child.name) == normalize_name(component)]
        if len(matches) != 1:
            return None
        path = matches[0]
    return path
