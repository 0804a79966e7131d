"""Select the units of a run and fingerprint their files."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from veridical.core.errors import InputError
from veridical.core.hashing import hash_file, hash_json
from veridical.core.options import suggest_name
from veridical.data.io.files import ArchiveMember, File
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Requirement, Source, Unit


@dataclass(frozen=True)
class SelectedUnit:
    """A unit selected for a run.

    Attributes:
        index: Its index in the whole dataset.
        cluster: The statistically independent group that it belongs to.
        content_hashes: The hash of each source that will be read, by sample field.
        probe_names: The probes that measure it.
    """

    unit: Unit
    index: int
    cluster: str
    content_hashes: Mapping[str, str]
    probe_names: tuple[str, ...] = ()

    def compute_fingerprint(self, needs: Collection[Requirement]) -> str:
        """Hash every input that can affect the rows of a probe that requires `needs`."""
        hashes = {name: self.content_hashes[name] for name in self.unit.get_sources(needs)}
        camera = repr(self.unit.get_camera((480, 640)))
        return hash_json([self.unit.name, self.index, self.cluster, hashes, camera])


def select_evenly(count: int, limit: int) -> list[int]:
    """Return the centre indices of at most `limit` equal segments of `range(count)`.

    >>> select_evenly(10, 2)
    [2, 7]
    """
    segment_count = min(count, limit)
    return [(2 * index + 1) * count // (2 * segment_count) for index in range(segment_count)]


def check_limit(limit: int | None) -> None:
    """Raise `InputError` if `limit` is less than 1."""
    if limit is not None and limit < 1:
        raise InputError(f"limit = {limit}: it must be 1 or more")


def select_units(
    dataset: Dataset, options: DataOptions, limit: int | None
) -> list[tuple[int, Unit]]:
    """Apply `options.sequences`, `options.frames` and then `limit`. Return (index, unit) pairs."""
    check_limit(limit)
    selected = list(enumerate(dataset.units))
    if options.sequences is not None:
        scenes = dict.fromkeys(unit.scene for unit in dataset.units if unit.scene)
        for name in options.sequences:
            if name not in scenes:
                raise InputError(f"the data has no scene {name}; {suggest_name(name, scenes)}")
        selected = [(index, unit) for index, unit in selected if unit.scene in options.sequences]
    selected = selected[options.frame_slice]
    if not selected:
        raise InputError(f"the data options select none of the {len(dataset.units)} units")
    if limit is None:
        return selected
    groups = defaultdict(list)  # Limit each group separately, so reserved units displace no others.
    for index, unit in selected:
        groups[unit.reserved_for].append((index, unit))
    return [group[index] for group in groups.values() for index in select_evenly(len(group), limit)]


def fingerprint_units(
    indexed_units: Sequence[tuple[int, Unit]], needs: Collection[Requirement]
) -> list[SelectedUnit]:
    """Hash the files that `needs` requires, and assign each unit to a cluster."""
    hash_cached = cache(hash_file_if_readable)  # All frames of a video share one file.
    cluster_by_image_hash: dict[str, str] = {}
    selected_units = []
    for index, unit in indexed_units:
        sources = unit.get_sources(needs)
        hashes = {name: hash_source(source, hash_cached) for name, source in sources.items()}
        # Duplicate images are not independent observations.
        cluster = unit.scene or cluster_by_image_hash.setdefault(hashes["image"], unit.name)
        selected_units.append(SelectedUnit(unit, index, cluster, hashes))
    return selected_units


def hash_source(source: Source, file_hasher: Callable[[File], str | None]) -> str:
    """Hash the files and settings of `source`."""
    return hash_json([*map(file_hasher, (source.file, *source.extra_files)), dict(source.settings)])


def hash_file_if_readable(file: File) -> str | None:
    """Return the hash of `file`, or None if it cannot be read."""
    try:
        return hash_file(file) if isinstance(file, ArchiveMember) or file.is_file() else None
    except OSError:
        return None  # Loading will fail too, and the run will record the reason.
