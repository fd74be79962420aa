"""Listing of the files under a source path, and of those that its declaration names. Readers open no other file."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from detlab_pipelines.errors import FileError
from detlab_pipelines.findings import escape_unprintable
from detlab_pipelines.formats.declaration import (
    DECLARATION_SUFFIXES,
    Declaration,
    list_label_directories,
    read_declaration,
    resolve_image_list,
)
from detlab_pipelines.image_formats import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES
from detlab_pipelines.shards.manifest import MANIFEST_FILE
from detlab_pipelines.source import Source

LISTED_IMAGE_SUFFIXES = IMAGE_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES
_SINGLE_FILE_SUFFIXES = (".json", ".xml", ".csv")
_ANNOTATION_SUFFIXES = (*_SINGLE_FILE_SUFFIXES, ".txt", *DECLARATION_SUFFIXES, ".names", ".labels")
_METADATA_NAMES = ("__MACOSX", "lost+found", ".git")


@dataclass
class FileListing:
    """The files under `root`, as maps from relative POSIX paths to full paths."""

    root: Path
    images: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    other_files: dict[str, str] = field(default_factory=dict)
    external_links: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason by full path
    declarations: list[Declaration] = field(default_factory=list)
    source_file: Path | None = None  # the source path, unless it is a directory

    def filter_annotations(self, *suffixes: str) -> list[str]:
        return [name for name in self.annotations if name.lower().endswith(suffixes)]


def list_directory(path: str | Path, follow_links: bool = False) -> FileListing:
    """List the files under the directory `path`, regardless of any declaration among them."""
    root = _resolve_existing_path(str(path))
    walker = _DirectoryWalker(FileListing(root), None if follow_links else [root.resolve()])
    walker.add_directory(root, "")
    return walker.listing


def list_source_files(source: Source, *, include_sibling_images: bool = True) -> list[FileListing]:
    """Return one listing per source path. `include_sibling_images=False` skips images next to an annotation file."""
    paths = list(dict.fromkeys(_resolve_existing_path(path) for path in source.paths))
    image_directories = [_resolve_existing_path(path) for path in source.images]
    roots = [path if path.is_dir() else path.parent for path in paths]
    listings = []
    for path, root in zip(paths, roots, strict=True):
        allowed_roots = None if source.follow_links else [item.resolve() for item in roots + image_directories]
        listing = FileListing(root, source_file=None if path.is_dir() else path)
        walker = _DirectoryWalker(listing, allowed_roots)
        if path.is_dir():
            _list_dataset_directory(walker)
        elif is_annotation_file(path):
            if include_sibling_images:
                walker.add_directory(root, "")
            listing.annotations, listing.other_files = {escape_unprintable(path.name): str(path)}, {}
        elif path.suffix.lower() in DECLARATION_SUFFIXES:
            _list_declaration_file(walker, path)
        else:
            raise FileError(
                path,
                "is not a directory, a JSON, XML or CSV annotation file, a data.yaml or an obj.data. "
                "Pass the dataset directory; extract an archive first.",
            )
        for directory in image_directories:
            if not directory.is_dir():
                raise FileError(directory, "is not a directory, which --images requires")
            image_listing = FileListing(directory)
            _DirectoryWalker(image_listing, allowed_roots).add_directory(directory, directory.name)
            known_paths = set(listing.images.values())
            listing.images |= {name: file for name, file in image_listing.images.items() if file not in known_paths}
            listing.external_links += image_listing.external_links
        listings.append(listing)
    return listings


def is_annotation_file(path: Path) -> bool:
    """Return whether the source `path` is one file that describes many images."""
    return path.suffix.lower() in _SINGLE_FILE_SUFFIXES and not path.is_dir()


def _resolve_existing_path(path: str) -> Path:
    if "://" in path:
        raise FileError(path, "contains no shards. Only shards can be remote: run `detlab data prepare` first.")
    absolute_path = Path(os.path.normpath(Path(path).expanduser().absolute()))
    if not absolute_path.exists():
        raise FileError(path, "does not exist")
    return absolute_path


def _list_dataset_directory(walker: _DirectoryWalker) -> None:
    listing = walker.listing
    walker.add_directory(listing.root, "")
    paths = [Path(listing.annotations[name]) for name in listing.filter_annotations(*DECLARATION_SUFFIXES)]
    listing.declarations = list(filter(None, map(read_declaration, paths)))
    has_images = bool(listing.images)
    for declaration in listing.declarations:
        # Beside the source's own images, a nested file that points elsewhere belongs to a clone of some repository.
        is_internal = all(entry.path.is_relative_to(listing.root) for entry in declaration.entries if entry.path)
        if is_internal or declaration.path.parent == listing.root or not has_images:
            _add_declared_files(walker, declaration)
    # For `--data export/valid`, the classes and `kpt_shape` are in export/data.yaml.
    parent_path = listing.root.parent / "data.yaml"
    if not listing.declarations and parent_path.is_file() and (parent := read_declaration(parent_path)):
        entry_paths = [entry.path for entry in parent.entries if entry.path]
        if any(path.is_relative_to(listing.root) for path in entry_paths):
            listing.declarations = [replace(parent, entries=())]


def _list_declaration_file(walker: _DirectoryWalker, path: Path) -> None:
    listing = walker.listing
    if not (declaration := read_declaration(path)):
        raise FileError(path, "declares no dataset: it has no `names`, and no `train` or `val` path that exists")
    declaration.raise_for_error()
    listing.declarations = [declaration]
    entry_paths = [entry.path for entry in declaration.entries if entry.path]
    if not entry_paths or any(entry_path.is_relative_to(listing.root) for entry_path in entry_paths):
        walker.add_directory(listing.root, "")
    listing.annotations[escape_unprintable(path.name)] = str(path)
    _add_declared_files(walker, declaration)


def _add_declared_files(walker: _DirectoryWalker, declaration: Declaration) -> None:
    """Add the lists, images and labels of `declaration` that the walk of the source directory did not reach."""
    is_recursive_by_directory: dict[str, bool] = {}
    list_paths = [entry.path for entry in declaration.entries if entry.path and not entry.path.is_dir()]
    for list_path in list_paths:
        with suppress(FileError):  # raised again when the list is read
            image_paths = filter(None, resolve_image_list(list_path, declaration).values())
            is_recursive_by_directory |= dict.fromkeys(map(posixpath.dirname, image_paths), False)
    is_recursive_by_directory |= {str(entry.path): True for entry in declaration.entries if entry.path}
    for image_directory, is_recursive in sorted(is_recursive_by_directory.items()):
        for directory in map(Path, list_label_directories(image_directory, declaration.is_darknet)):
            if directory.is_dir():
                walker.add_declared_directory(directory, declaration.root, is_recursive)
    known_paths = set(walker.listing.annotations.values())
    for path in filter(None, [*list_paths, declaration.class_list_path]):
        if str(path) not in known_paths:
            walker.listing.annotations[walker.get_declared_name(path, declaration.root)] = str(path)


@dataclass
class _DirectoryWalker:
    listing: FileListing
    allowed_roots: list[Path] | None  # where symbolic links may point; None allows any target
    paths_by_name: dict[str, Path] = field(default_factory=dict)  # of the directories whose files are listed

    def add_declared_directory(self, directory: Path, dataset_root: Path, is_recursive: bool) -> None:
        """Add `directory` even if it is hidden, or outside the source, or reached through a symbolic link."""
        name = self.get_declared_name(directory, dataset_root)
        if name in self.paths_by_name and not is_recursive:
            return
        if self.allowed_roots:
            self.allowed_roots.append(directory.resolve())
        listing = self.listing
        listing.external_links = [link for link in listing.external_links if not directory.is_relative_to(link)]
        listing.skipped = {
            path: reason for path, reason in listing.skipped.items() if not directory.is_relative_to(path)
        }
        if not (name in self.paths_by_name and directory.is_relative_to(listing.root)):
            self.add_directory(directory, name, is_recursive=is_recursive)

    def get_declared_name(self, path: Path, dataset_root: Path) -> str:
        """Return `path` relative to the source or else to `dataset_root`, or in full if that name is taken."""
        base = self.listing.root if path.is_relative_to(self.listing.root) else dataset_root
        relative_parts = Path(os.path.relpath(path, base)).parts
        name = escape_unprintable("/".join(part for part in relative_parts if part != ".."))
        is_taken = self.paths_by_name.get(name, path) != path or self.listing.annotations.get(name, str(path)) != str(
            path
        )
        return escape_unprintable(path.as_posix()) if is_taken else name

    def add_directory(
        self, directory: Path, prefix: str, ancestors: tuple[Path, ...] = (), is_recursive: bool = True
    ) -> None:
        listing, real_path = self.listing, directory.resolve()
        if real_path in ancestors:
            return
        try:
            with os.scandir(directory) as iterator:
                entries = sorted(iterator, key=lambda entry: entry.name)
        except OSError as error:
            raise FileError(directory, f"cannot be read ({error.strerror})") from error
        names = [entry.name for entry in entries]
        if "pyvenv.cfg" in names or (MANIFEST_FILE in names and any(name.endswith(".parquet") for name in names)):
            return
        self.paths_by_name[prefix] = directory
        for entry in entries:
            if entry.name.startswith("._") or entry.name in _METADATA_NAMES:
                continue
            name, lowercase_name = posixpath.join(prefix, escape_unprintable(entry.name)), entry.name.lower()
            is_image = lowercase_name.endswith(LISTED_IMAGE_SUFFIXES)
            is_data = is_image or lowercase_name.endswith(_ANNOTATION_SUFFIXES)
            if entry.is_symlink() and not Path(entry).exists():
                listing.skipped[entry.path] = "is a broken symbolic link"
            elif entry.name.startswith("."):
                if is_data or entry.is_dir():
                    listing.skipped[entry.path] = "is hidden"
            elif not (entry.is_dir() or (is_data and entry.is_file())):
                listing.other_files[name] = entry.path
            elif entry.is_symlink() and not self._is_allowed(Path(entry).resolve()):
                listing.external_links.append(entry.path)
            elif not entry.is_dir():
                (listing.images if is_image else listing.annotations)[name] = entry.path
            elif is_recursive:
                self.add_directory(Path(entry), name, (*ancestors, real_path))

    def _is_allowed(self, target: Path) -> bool:
        return not self.allowed_roots or any(map(target.is_relative_to, self.allowed_roots))
