"""Uniform access to files on disk and members of a tar archive."""

import io
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from veridical.core.errors import InputError
from veridical.core.paths import is_hidden
from veridical.data.outputs import is_contact_sheet, is_output_directory, is_run_directory


@dataclass(frozen=True)
class ArchiveMember:
    """A file in an uncompressed tar archive, read without extraction. Thread-safe."""

    archive: Path
    member_path: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.archive}/{self.member_path}"

    @property
    def name(self) -> str:
        """The final path component."""
        return PurePosixPath(self.member_path).name

    @property
    def suffix(self) -> str:
        """The file extension, including the dot."""
        return PurePosixPath(self.member_path).suffix

    def read_bytes(self) -> bytes:
        """Return the member's content."""
        with self.archive.open("rb") as stream:
            stream.seek(self.offset)
            return stream.read(self.size)

    def open(self, mode: Literal["rb"]) -> io.BytesIO:
        """Return the member's content as a binary stream."""
        return io.BytesIO(self.read_bytes())


File = Path | ArchiveMember


class FileTree(dict[str, File]):
    """All files under a directory or in a tar archive, keyed by `ROOT_NAME/relative/path`.

    Readers match path suffixes, so `root` may be any ancestor of the data.
    Veridical's output below `root` is excluded.
    """

    def __init__(self, root: Path | None, dataset: str) -> None:
        if root is None:
            raise InputError(f"a path is required: {dataset}:PATH (see veridical fetch {dataset})")
        if not root.exists():
            raise InputError(f"{root} does not exist")
        self.root = root
        files = _walk_directory(root) if root.is_dir() else _walk_archive(root)
        root_name = Path(os.path.abspath(root)).name  # noqa: PTH100 (must not resolve symlinks)
        super().__init__((f"{root_name}/{name}", file) for name, file in files)

    def match_paths(self, pattern: str) -> list[re.Match[str]]:
        """Match `pattern` against trailing path components. Group 1 is the preceding prefix."""
        regex = re.compile(f"(.*?/|){pattern}")
        matches = {path: match for path in self if (match := regex.fullmatch(path))}
        return [matches[path] for path in sorted(matches, key=get_natural_sort_key)]

    def find_file(self, name: str) -> File | None:
        """Return the first file whose path ends with `name`, or else that sibling of `root`."""
        if matches := self.match_paths(re.escape(name)):
            return self[matches[0][0]]
        return sibling if (sibling := self.root.parent / name).is_file() else None

    def require_file(self, path: str) -> File:
        """Return the file at `path`. Raise `InputError` if it is missing."""
        if path not in self:
            raise InputError(f"{self.root.parent / path} is missing")
        return self[path]


def get_natural_sort_key(path: Path | str) -> tuple[list[str | int], str]:
    """Return a sort key that orders `frame2` before `frame10`."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def sanitize_filename(name: Path | str) -> str:
    """Escape invalid Unicode in a file name, so that JSON and Parquet can store it."""
    text = name.as_posix() if isinstance(name, Path) else name
    return text.encode(errors="backslashreplace").decode()


def read_text(file: File) -> str:
    """Read a UTF-8 text file, with or without a byte order mark."""
    try:
        return file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}") from None


def _walk_directory(root: Path) -> Iterator[tuple[str, Path]]:
    def raise_error(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}")

    visited = set()
    for parent, subdirectories, names in os.walk(root, onerror=raise_error, followlinks=True):
        directory = Path(parent)
        subdirectories[:] = sorted(name for name in subdirectories if not is_hidden(name))
        files = {name: directory / name for name in names if not is_hidden(name)}
        is_output = is_run_directory if directory == root else is_output_directory
        if directory.resolve() in visited or is_output(files, subdirectories):
            subdirectories.clear()
            continue
        visited.add(directory.resolve())
        prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts)
        for name, file in files.items():
            if not is_contact_sheet(name, files):
                yield prefix + name, file


def _walk_archive(archive: Path) -> Iterator[tuple[str, ArchiveMember]]:
    files = defaultdict[PurePosixPath, dict[str, ArchiveMember]](dict)
    try:
        with tarfile.open(archive, "r:") as tar:
            for entry in tar:
                path = PurePosixPath(entry.name)
                if entry.isfile() and not any(map(is_hidden, path.parts)):
                    member = ArchiveMember(archive, str(path), entry.offset_data, entry.size)
                    files[path.parent][path.name] = member
    except tarfile.TarError as error:
        raise InputError(
            f"{archive} is not a directory or a complete, uncompressed tar archive ({error})"
        ) from None
    subdirectories = defaultdict[PurePosixPath, set[str]](set)
    for directory in files:
        for child, parent in zip((directory, *directory.parents), directory.parents, strict=False):
            subdirectories[parent].add(child.name)
    output_directories = {
        directory
        for directory in {*files, *subdirectories}
        if is_output_directory(files.get(directory, {}), subdirectories.get(directory, ()))
        # A directory that contains the whole archive is the root that the user named.
        and not all(path.is_relative_to(directory) for path in files)
    }
    for directory, members in files.items():
        if output_directories.isdisjoint((directory, *directory.parents)):
            for name, member in members.items():
                if not is_contact_sheet(name, members):
                    yield member.member_path, member
