"""What every reader returns: a dataset of units, each of which loads as a sample."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self, cast, get_args

import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Floats, Image, Map, Mask, Size
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.data.io.files import File
from veridical.data.pairs import Pair
from veridical.geometry.distortion import Undistortion
from veridical.geometry.resampling import get_size, resize, resize_nearest, scale_size_to_area
from veridical.stimuli.seeding import compute_perceptual_hash, make_stimulus_rng

MapLayer = Literal["depth", "filled_depth", "depicted_depth", "labels", "instances", "ignore"]
Relation = Literal["next_frame", "twin", "track"]
Layer = Literal[MapLayer, Relation, "pose", "pairs"]
"""What a sample may hold besides its image and camera. Only the layers in use are read."""
Requirement = Layer | Literal["camera", "metres"]
"""What a probe may require of the data."""

MAP_LAYERS = get_args(MapLayer)
DEFAULT_FOV_DEGREES = 60
MAX_FOV_DEGREES = 140
"""No pinhole camera is wider. A larger value indicates a focal length in millimetres."""


def describe_requirement(requirement: Requirement) -> str:
    """Format `requirement` for a message."""
    return requirement.replace("_", " ")


@dataclass(frozen=True, eq=False)
class RelatedFrames:
    """Other frames that belong to a sample, and the record that describes the relation.

    | Relation     | `frames`                                          | `record`            |
    |--------------|---------------------------------------------------|---------------------|
    | `next_frame` | A later view, with its pose and any depth         | None                |
    | `twin`       | The frame that differs from the sample in one way | `CounterpartRecord` |
    | `track`      | Each view of the track, then another scene        | `Track`             |
    """

    frames: Sequence["Sample"]
    record: Any = None


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its annotations. Every map is (H, W).

    Attributes:
        image: RGB after EXIF rotation, uint8 (H, W, 3).
        name: The unit's name.
        scene: The unit's scene.
        subset: The part of the dataset that it belongs to, if parts are reported separately.
        index: Its index in the whole dataset, before any selection.
        seed: The run's seed.
        camera: The intrinsics.
        depth: Ground-truth z depth, NaN where invalid. In metres if the dataset is `metric`.
        filled_depth: `depth` with its holes interpolated, if the dataset has both.
        depicted_depth: The depth of what a mirror, glass or an illusion appears to show.
        labels: Indices into the dataset's `label_names`; 0 is unlabelled.
        instances: Object ids that are consistent across the views of a scene; 0 is none.
        ignore: Pixels that are never scored.
        pose: Camera to world in metres (x right, y down, z forward), (4, 4).
        pairs: Point pairs with a known depth order.
        related: Other frames, by their relation to this one.
        resize_factor: The factor by which the image's sides were resized after it was read.
    """

    image: Image
    name: str = ""
    scene: str | None = None
    subset: str | None = None
    index: int = 0
    seed: int = 0
    camera: Camera | None = None
    depth: Map | None = None
    filled_depth: Map | None = None
    depicted_depth: Map | None = None
    labels: NDArray[np.int32] | None = None
    instances: NDArray[np.int32] | None = None
    ignore: Mask | None = None
    pose: Floats | None = None
    pairs: Sequence[Pair] = ()
    related: Mapping[Relation, RelatedFrames] = field(default_factory=dict)
    resize_factor: float = 1.0

    @property
    def size(self) -> Size:
        """The image's height and width."""
        return get_size(self.image)

    @property
    def camera_or_default(self) -> Camera:
        """`camera`, or one with `DEFAULT_FOV_DEGREES` if that is unknown."""
        return self.camera or Camera.from_field_of_view(DEFAULT_FOV_DEGREES, self.size)

    @cached_property
    def _memo(self) -> dict[str, Any]:
        return {}

    def memoize[T](self, key: str, compute: Callable[[], T]) -> T:
        """Return `compute()`, evaluated once for each `key` during the life of this sample."""
        if key not in self._memo:
            self._memo[key] = compute()
        return cast("T", self._memo[key])

    def make_rng(self, purpose: str) -> np.random.Generator:
        """Return a generator seeded by the image's content, the run's seed and `purpose`."""
        image_hash = self.memoize("perceptual hash", lambda: compute_perceptual_hash(self.image))
        return make_stimulus_rng(image_hash, self.seed, purpose)

    def resize_to_area(self, pixel_count: int) -> Self:
        """Resize this sample and its related frames to about `pixel_count` pixels each."""
        related = {
            relation: replace(group, frames=[f.resize_to_area(pixel_count) for f in group.frames])
            for relation, group in self.related.items()
        }
        return replace(self.resize(scale_size_to_area(self.size, pixel_count)), related=related)

    def limit_area(self, pixel_count: int) -> Self:
        """Downscale to about `pixel_count` pixels if the image has more."""
        return self.resize_to_area(pixel_count) if math.prod(self.size) > pixel_count else self

    def resize(self, size: Size) -> Self:
        """Resize the image, its maps, its pairs and its camera together."""
        return replace(
            self,
            image=resize(self.image, size),
            camera=self.camera.rescale(self.size, size) if self.camera else None,
            pairs=[pair.resize(self.size, size) for pair in self.pairs],
            resize_factor=self.resize_factor * math.sqrt(math.prod(size) / math.prod(self.size)),
            **self._transform_maps(lambda values: resize_nearest(values, size)),
        )

    def undistort(self) -> Self:
        """Remove lens distortion from the image and its maps, if the camera has any."""
        if not (self.camera and self.camera.distortion):
            return self
        undistortion = Undistortion.from_camera(self.camera, self.size)
        return replace(
            self,
            image=undistortion.remap_image(self.image),
            camera=undistortion.camera,
            **self._transform_maps(undistortion.remap_nearest),
        )

    def _transform_maps(self, transform: Callable[[Any], Any]) -> dict[str, Any]:
        maps = {name: getattr(self, name) for name in MAP_LAYERS}
        return {name: transform(values) for name, values in maps.items() if values is not None}


@dataclass(frozen=True)
class Source:
    """A file, and how to read one layer of a sample from it.

    Attributes:
        file: The file. Its bytes enter the data's fingerprint.
        reader: Called as `reader(file, *extra_files, **settings)`. Raises `Skip` or `InputError`.
        settings: JSON values that also determine the result, such as a frame index or a scale.
        extra_files: Other files that the result depends on.
        needs_camera: `reader` also takes the image's `size` and `camera`.
    """

    file: File
    reader: Callable[..., Any]
    settings: Mapping[str, Any] = field(default_factory=dict)
    extra_files: tuple[File, ...] = ()
    needs_camera: bool = False

    def read(self, size: Size | None = None, camera: Camera | None = None) -> Any:
        """Read the layer."""
        geometry = {"size": size, "camera": camera} if self.needs_camera else {}
        return self.reader(self.file, *self.extra_files, **geometry, **self.settings)


@dataclass(frozen=True)
class Unit:
    """A sample before it is read, so that a dataset of any length fits in memory.

    Attributes:
        name: Unique within the dataset.
        image: The source of the image.
        scene: Units of one scene are not independent. None means that this one is.
        layers: The source of each other layer.
        camera: The intrinsics, or a function from the image's size to them.
        camera_origin: Where the intrinsics were declared, for error messages.
        subset: The part of the dataset that it belongs to, if parts are reported separately.
        rendered: The image is synthetic.
        reserved_for: Only probes that use this layer select the unit.
    """

    name: str
    image: Source
    scene: str | None = None
    layers: Mapping[Layer, Source] = field(default_factory=dict)
    camera: Camera | Callable[[Size], Camera] | None = None
    camera_origin: str = "the dataset's calibration"
    subset: str | None = None
    rendered: bool = False
    reserved_for: Requirement | None = None

    def has(self, requirement: Requirement) -> bool:
        """Return whether the unit meets `requirement`. Only the dataset knows the depth's unit."""
        if requirement == "camera":
            return self.camera is not None
        return ("depth" if requirement == "metres" else requirement) in self.layers

    def get_camera(self, size: Size) -> Camera | None:
        """Return the intrinsics for an image of `size`."""
        return self.camera(size) if callable(self.camera) else self.camera

    def get_sources(self, requirements: Collection[Requirement]) -> dict[str, Source]:
        """Return the sources that `load` reads, by layer name."""
        names = set(requirements)
        if "twin" in names and "twin" in self.layers:
            names |= {"depth", "depicted_depth"}
        if {"depth", "filled_depth"} & names:
            names.add("ignore")
        return {"image": self.image} | {k: v for k, v in self.layers.items() if k in names}

    def load(
        self, requirements: Collection[Requirement] = (), *, index: int = 0, seed: int = 0
    ) -> Sample:
        """Read the image, the camera, and the layers among `requirements`."""
        sources = self.get_sources(requirements)
        image = sources.pop("image").read()
        size = get_size(image)
        camera = self.get_camera(size)
        if camera and (degrees := camera.get_field_of_view(size)) > MAX_FOV_DEGREES:
            raise InputError(
                f"{self.camera_origin}: a focal length of {camera.fx:g} would make "
                f"{self.image.file.name} {degrees:.0f}° wide; give it in pixels, not millimetres"
            )
        layers = {name: source.read(size, camera) for name, source in sources.items()}
        for name in MAP_LAYERS:
            if name in layers and (map_size := get_size(layers[name])) != size:
                raise InputError(
                    f"{sources[name].file} is {map_size[1]}x{map_size[0]}, but its image is "
                    f"{size[1]}x{size[0]} once any EXIF rotation is applied"
                )
        layers["related"] = {
            name: layers.pop(name) for name in get_args(Relation) if name in layers
        }
        return Sample(image, self.name, self.scene, self.subset, index, seed, camera, **layers)


@dataclass(frozen=True)
class Dataset:
    """Units in a fixed order, and the properties that they share.

    Attributes:
        units: The unread samples.
        metric: Depth is in metres. Otherwise each image has its own unknown scale.
        depth_filled: Holes in the depth were interpolated, so sensor coverage is undefined.
        label_names: The class name of each label value.
        ignored: Files that were found and are not images.
        sparse: Depth is known only at a few measured points.
        family: The public dataset that this is or is part of, such as "nyu".
        protocol: Its standard accuracy protocol.
        expected_count: The published number of units in its split.
        missing: The reason for each frame that was listed or partly found, but is not a unit.
    """

    units: tuple[Unit, ...]
    metric: bool = False
    depth_filled: bool = False
    label_names: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    sparse: bool = False
    family: str | None = None
    protocol: str = "plain"
    expected_count: int | None = None
    missing: Mapping[str, str] = field(default_factory=dict)

    def provides(self, requirement: Requirement) -> bool:
        """Return whether any unit meets `requirement`."""
        has_unit = self.metric or requirement != "metres"
        return has_unit and any(unit.has(requirement) for unit in self.units)

    def list_missing(self, requirements: Collection[Requirement]) -> list[str]:
        """Describe each of `requirements` that no unit meets."""
        return [describe_requirement(r) for r in sorted(requirements) if not self.provides(r)]
