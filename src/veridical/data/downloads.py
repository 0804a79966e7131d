"""Download datasets that have public URLs, and print instructions for the others."""

import http.client
import re
import shutil
import tarfile
import tempfile
import urllib.error
import urllib.request
import zipfile
import zlib
from os import PathLike
from pathlib import Path

from filelock import FileLock, Timeout
from rich import progress
from rich.console import Console

from veridical.core.errors import InputError, describe_error
from veridical.core.options import Options, suggest_name
from veridical.data.io.tables import read_toml

COMPRESSED_SUFFIXES = (".zip", ".tar.gz", ".tgz")
"""Archives that are extracted. An uncompressed .tar is read in place."""
MAX_ATTEMPTS = 4
STAGING_DIRECTORY = ".veridical-fetch"


class DownloadSource(Options):
    """The download source of one dataset.

    Attributes:
        files: The URLs to download.
        manual: Instructions for the files that have no public URL.
        data: The template of the dataset's DATA argument. By default `NAME:{directory}`.
    """

    licence: str
    files: tuple[str, ...] = ()
    manual: str = ""
    data: str = ""


def list_download_sources() -> dict[str, DownloadSource]:
    """Return the download sources by dataset name."""
    entries = read_toml(Path(__file__).with_name("downloads.toml"))
    return {name: DownloadSource(**fields) for name, fields in entries.items()}


def fetch(
    name: str, out: str | PathLike[str] | None = None, *, mirror: str | None = None
) -> str | None:
    """Download and extract a dataset, resuming any interrupted download.

    Args:
        name: The dataset name.
        out: The output directory, by default `datasets/NAME`. No existing file is overwritten.
        mirror: An alternative HTTP base URL that serves the same file names.

    Returns:
        The DATA argument that opens the dataset, or None if it has no public URL.
    """
    sources = list_download_sources()
    if name not in sources:
        raise InputError(f"{name} cannot be fetched; {suggest_name(name, sources)}")
    if mirror and not re.match(r"https?://", mirror):
        raise InputError(f"mirror {mirror} is not an http or https URL")
    source, directory = sources[name], Path(out or Path("datasets", name)).expanduser()
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(f"Licence: {source.licence}")
    if source.files:
        (directory / STAGING_DIRECTORY).mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(directory / STAGING_DIRECTORY / "lock", timeout=0):
                for url in source.files:
                    path = directory / url.rpartition("/")[2]
                    _fetch_file(f"{mirror.rstrip('/')}/{path.name}" if mirror else url, path)
        except Timeout:
            raise InputError(f"another fetch is writing to {directory}") from None
    if source.manual:
        console.print(source.manual)
    return (
        (source.data or name + ":{directory}").format(directory=directory) if source.files else None
    )


def _fetch_file(url: str, path: Path) -> None:
    """Download `url` to `path` with retries. Extract a compressed archive into its directory."""
    partial_file = path.parent / STAGING_DIRECTORY / f"{path.name}.part"
    extraction_marker = partial_file.with_suffix(".unpacked")
    is_compressed = path.name.endswith(COMPRESSED_SUFFIXES)
    if extraction_marker.exists() or (path.exists() and not is_compressed):
        return
    for attempt in range(1, MAX_ATTEMPTS + 1):
        try:
            _resume_download(url, partial_file)
            break
        except (OSError, http.client.HTTPException) as error:
            is_client_error = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if is_client_error or attempt == MAX_ATTEMPTS:
                raise InputError(f"failed to download {url} ({describe_error(error)})") from error
    if is_compressed:
        _extract_archive(partial_file, path.parent, path.name)
        extraction_marker.touch()
        partial_file.unlink()
    else:
        partial_file.replace(path)


def _resume_download(url: str, partial_file: Path) -> None:
    """Append to `partial_file`, or restart it if the remote file has changed."""
    version_file = partial_file.with_suffix(".version")
    offset = partial_file.stat().st_size if partial_file.exists() and version_file.exists() else 0
    headers = {"Range": f"bytes={offset}-", "If-Range": version_file.read_text()} if offset else {}
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60)
    except urllib.error.HTTPError as error:
        if offset and error.code == 416:  # Range Not Satisfiable: the file is already complete.
            return
        raise
    with response:
        offset = offset if response.status == 206 else 0
        content_length = response.headers.get("Content-Length")
        total_bytes = offset + int(content_length) if content_length else None
        progress_bar = progress.Progress(
            progress.TextColumn(partial_file.stem, markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TimeRemainingColumn(compact=True),
            console=Console(stderr=True),
        )
        with progress_bar, partial_file.open("ab" if offset else "wb") as stream:
            version_file.unlink(missing_ok=True)
            if version := response.headers.get("ETag") or response.headers.get("Last-Modified"):
                version_file.write_text(version)
            task = progress_bar.add_task("", total=total_bytes, completed=offset)
            while chunk := response.read1(1 << 20):
                progress_bar.advance(task, stream.write(chunk))
    if total_bytes is not None and partial_file.stat().st_size != total_bytes:
        raise ConnectionError("the connection closed before the download was complete")


def _extract_archive(archive: Path, directory: Path, name: str) -> None:
    """Extract through a temporary directory, so that no file is incomplete or overwritten."""
    with tempfile.TemporaryDirectory(dir=directory / STAGING_DIRECTORY) as temp_directory:
        try:
            if name.endswith(".zip"):
                with zipfile.ZipFile(archive) as zip_file:
                    zip_file.extractall(temp_directory)  # This strips ".." and any leading "/".
            else:
                with tarfile.open(archive) as tar_file:
                    tar_file.extractall(temp_directory, filter="data")
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
            archive.unlink()
            raise InputError(f"{name} is corrupt or unsafe ({describe_error(error)})") from error
        for file in [path for path in Path(temp_directory).rglob("*") if path.is_file()]:
            target = directory / file.relative_to(temp_directory)
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, target)
