"""The base class of `posters` and `pairs`, which both paste a poster onto a wall."""

from pathlib import Path
from typing import Self

from pydantic import Field

from veridical.core.arrays import Image, Map
from veridical.core.errors import InputError, Skip
from veridical.data.builtin import get_builtin_image
from veridical.data.io.files import File
from veridical.data.io.images import make_image_unit, read_image_directory
from veridical.data.sample import Dataset, Sample, Unit
from veridical.probes.common.ground_truth import OTHER
from veridical.probes.perception.base import PerceptionProbe
from veridical.stimuli.posters import Wall, crop_to_poster, find_wall

POSTER_IMAGES = ("motorcycle", "astronaut", "cat", "coffee", "rocket")
"""The built-in images that are in colour and show objects at several depths."""


class PosterProbe(PerceptionProbe):
    """A probe that pastes posters onto the walls in its images."""

    pictures_from: str | None = None
    """An image or a directory of images to use as posters, instead of the built-in ones."""
    reach: float = Field(0.7, ge=0.2, le=1)
    """The poster's size, as a fraction of the distance from its centre to the wall's edge."""

    _posters: tuple[Unit, ...] = ()

    @property
    def poster_files(self) -> list[File]:
        """The files of the poster images."""
        return [unit.image.file for unit in self._posters]

    def configure(self, dataset: Dataset) -> Self:
        probe = super().configure(dataset)
        if self.pictures_from is None:
            probe._posters = tuple(map(get_builtin_image, POSTER_IMAGES))
        elif (path := Path(self.pictures_from).expanduser()).is_dir():
            probe._posters = read_image_directory(path).units
        elif path.is_file():
            probe._posters = (make_image_unit(path, path.name),)
        else:
            raise InputError(f"{self.name}.pictures_from={path} does not exist")
        return probe

    def choose_poster_image(self, sample: Sample) -> Image:
        """Draw one of the poster images at random for `sample`."""
        unit = self._posters[sample.make_rng("poster").integers(len(self._posters))]
        try:
            return crop_to_poster(unit.image.read())
        except Skip as reason:
            raise InputError(f"{unit.image.file} cannot be used as a poster: {reason}") from None

    def find_poster_wall(self, sample: Sample, ground_truth: Map) -> Wall | None:
        """Find a wall among the pixels labelled "wall", or without that label among all."""
        if sample.labels is not None and "wall" in self._reader.label_names:
            candidates = self._reader.get_label_mask(sample, {"wall"})
        else:
            candidates = self._reader.classify_surfaces(sample) == OTHER
        return find_wall(ground_truth, sample.camera_or_default, candidates)
