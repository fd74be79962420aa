"""Selection of the class list or declaration that describes a directory of YOLO labels."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from detlab_pipelines.errors import FileError
from detlab_pipelines.findings import format_names
from detlab_pipelines.formats.declaration import CONVENTIONAL_NAMES, Declaration, read_class_list
from detlab_pipelines.formats.listing import FileListing
from detlab_pipelines.formats.sniffing import classify_text_file
from detlab_pipelines.formats.yolo import YoloSchema

_CLASS_LIST = re.compile(r"(.*/)?((predefined_)?classes\.txt|labels\.txt|[^/]*\.names|[^/]*\.labels)", re.IGNORECASE)


class SchemaFinder:
    def __init__(self, listing: FileListing) -> None:
        self._listing = listing

    @cached_property
    def class_list_paths(self) -> list[Path]:
        """The files that list class names. The label file of an image named classes.jpg is not one."""
        paths = [path for name, path in self._listing.annotations.items() if _CLASS_LIST.fullmatch(name)]
        return [Path(path) for path in paths if classify_text_file(path) in ("unknown", "unsupported")]

    def get_declared_schema(self, declaration: Declaration, label_directory: Path) -> YoloSchema:
        declaration.raise_for_error()
        schema = YoloSchema(declaration.class_names, declaration.keypoint_shape, is_declared=True)
        if schema.class_names:
            return schema
        class_lists = _select_nearest(self.class_list_paths, label_directory)
        return replace(schema, class_names=self._read_class_lists(class_lists))

    def find_schema(self, label_directory: Path) -> YoloSchema:
        """Return the schema of the nearest related declaration, or else of the nearest class list."""
        declarations = self.list_related_declarations(label_directory)
        if not declarations:
            return YoloSchema(self._read_class_lists(_select_nearest(self.class_list_paths, label_directory)))
        schemas = [self.get_declared_schema(declaration, label_directory) for declaration in declarations]
        if any(schema != schemas[0] for schema in schemas):
            raise self._build_disagreement_error([declaration.path for declaration in declarations])
        return schemas[0]

    def list_related_declarations(self, label_directory: Path) -> list[Declaration]:
        """Return the nearest declarations that describe `label_directory`, as opposed to another dataset."""
        declarations = self._listing.declarations
        if self._listing.source_file:
            return declarations
        conventional = [item for item in declarations if item.path.name.lower() in CONVENTIONAL_NAMES]
        ancestors = [item for item in declarations if label_directory.is_relative_to(item.path.parent)]
        tiers = [[item for item in ancestors if item in conventional or any(entry.path for entry in item.entries)]]
        if not _select_nearest(self.class_list_paths, label_directory):
            tiers += [[item for item in ancestors if item.class_names and not item.entries], ancestors, conventional]
        related = next(filter(None, tiers), [])
        nearest_paths = _select_nearest([item.path for item in related], label_directory)
        return [item for item in related if item.path in nearest_paths]

    def _read_class_lists(self, paths: list[Path]) -> dict[int, str] | None:
        class_lists = [read_class_list(str(path)) for path in paths]
        if any(names != class_lists[0] for names in class_lists):
            raise self._build_disagreement_error(paths)
        return next(iter(class_lists), None)

    def _build_disagreement_error(self, paths: list[Path]) -> FileError:
        names = format_names(path.relative_to(self._listing.root, walk_up=True) for path in paths)
        return FileError(self._listing.root, f"has class lists that disagree: {names}. Keep one of them.")


def _select_nearest(paths: list[Path], label_directory: Path) -> list[Path]:
    """Return those of `paths` in the nearest ancestor of `label_directory`, else in a sibling of an ancestor.

    train/labels/classes.txt also describes val/labels. A file that is further away belongs to another dataset.
    """
    ancestors = [label_directory, *label_directory.parents]
    for directory in ancestors:
        if selected := [path for path in paths if path.parent == directory]:
            return selected
    for directory in ancestors:
        if selected := [
            path
            for path in paths
            if path.parent.parent == directory
            or (path.parent.parent.parent == directory and path.parent.name == label_directory.name)
        ]:
            return selected
    return []
