"""Rendered views, and reprojection between them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from veridical.core.arrays import Map, Mask, Size, Values
from veridical.data.counterparts import CounterpartRecord
from veridical.data.synthetic import renderer
from veridical.data.synthetic.postprocessing import denoise_radiance
from veridical.data.synthetic.renderer import GeometryBuffer, RayCaster
from veridical.data.synthetic.scene import Scene, Viewpoint
from veridical.geometry.resampling import get_size
from veridical.geometry.two_view import CameraPair, Correspondences

OCCLUSION_TOLERANCE = 0.01
"""The maximum relative depth difference at which a point counts as visible in both views."""


@dataclass(frozen=True, eq=False)
class RenderedView:
    """A view's linear radiance, (H, W, 3), and its G-buffer."""

    viewpoint: Viewpoint
    radiance: Values
    gbuffer: GeometryBuffer

    @classmethod
    def from_scene(
        cls, scene: Scene, viewpoint: Viewpoint, size: Size, unfolded: RayCaster | None = None
    ) -> Self:
        """Render `scene`. If it has mirrors, `unfolded` is the geometry with its reflections."""
        geometry = RayCaster(scene)
        gbuffer = geometry.render_gbuffer(viewpoint, size)
        noisy = renderer.trace_radiance(scene, viewpoint, (size[0] // 2, size[1] // 2))
        auxiliary = (unfolded or geometry).render_auxiliary(viewpoint, size)
        radiance = denoise_radiance(noisy, auxiliary, float(np.nanmedian(gbuffer.depth)))
        return cls(viewpoint, radiance, gbuffer)

    @property
    def depth(self) -> Map:
        """The z depth in metres, (H, W)."""
        return self.gbuffer.depth

    @property
    def size(self) -> Size:
        """The image size as (rows, columns)."""
        return get_size(self.depth)

    def with_geometry(self, scene: Scene) -> Self:
        """Return the same radiance with the G-buffer of `scene`, which must look identical."""
        return replace(self, gbuffer=RayCaster(scene).render_gbuffer(self.viewpoint, self.size))

    def blend_radiance(self, radiance: Values, alpha: Map | Mask) -> Self:
        """Blend in `radiance`, (H, W, 3), with a per-pixel `alpha` from 0 to 1."""
        return replace(self, radiance=self.radiance + alpha[..., None] * (radiance - self.radiance))

    def find_correspondences(self, other: "RenderedView") -> Correspondences:
        """Reproject each pixel into `other`. Occluded pixels are marked as not visible."""
        source, target = self.viewpoint, other.viewpoint
        cameras = CameraPair.from_poses(
            source.get_camera(self.size), source.pose, target.get_camera(other.size), target.pose
        )
        matches = cameras.reproject_depth(self.depth, other.size)
        unoccluded = (
            np.abs(matches.warp_backward(other.depth) / matches.depth - 1) < OCCLUSION_TOLERANCE
        )
        return replace(matches, is_visible=matches.is_visible & unoccluded)


@dataclass(frozen=True, eq=False)
class SyntheticFrame:
    """A rendered view with its name and annotations.

    Attributes:
        depicted: For a mirror or a counterpart, the depth of the alternative interpretation. It
            equals the ground truth outside the changed region, and is NaN where undefined.
    """

    name: str
    view: RenderedView
    depicted: Map | None = None
    kinship: CounterpartRecord | None = None
