"""Rendering with Mitsuba 3, whose `scalar_rgb` variant needs no compiler or GPU."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Floats, Map, Mask, Size, Values
from veridical.core.plugins import import_extra
from veridical.data.synthetic.materials import TEXTURE_SIZE, Material
from veridical.data.synthetic.meshes import Mesh, merge_meshes
from veridical.data.synthetic.scene import BACKGROUND_LABELS, LABELS, Scene, Viewpoint
from veridical.geometry.projection import compute_ray_lengths
from veridical.geometry.resampling import resize

NEAR_PLANE = 0.01
SAMPLES_PER_PIXEL = 12
DIFFUSE_BOUNCES, MIRROR_BOUNCES = 3, 10
FROM_MITSUBA = np.diag([-1.0, -1, 1, 1])
"""Mitsuba's camera axes have x to the left and y up."""


@dataclass(frozen=True, eq=False)
class GeometryBuffer:
    """The G-buffer, sampled at pixel centres. Each array is (H, W).

    Attributes:
        depth: The z depth in metres, NaN for the sky.
        labels: Indices into `LABELS`.
        instances: Instance ids, 0 for the background.
    """

    depth: Map
    labels: NDArray[np.uint8]
    instances: NDArray[np.uint16]

    def get_label_mask(self, *labels: str) -> Mask:
        """Return the mask of the pixels that have any of `labels`."""
        return np.isin(self.labels, [LABELS.index(label) for label in labels])


@dataclass(frozen=True, eq=False)
class AuxiliaryBuffers:
    """Pixel-averaged denoiser inputs, each (H, W, 3). The sky has albedo 1 and a zero normal."""

    albedo: Values
    normals: Values
    positions: Values


class RayCaster:
    """Casts primary rays against a scene's geometry and textures, without lighting.

    All meshes are merged, because Mitsuba's `aov` integrator iterates over every shape per ray.
    """

    def __init__(self, scene: Scene) -> None:
        parts = []
        for index, obj in enumerate(scene.objects, 1):
            ids = LABELS.index(obj.label), 0 if obj.label in BACKGROUND_LABELS else index
            parts += [(mesh, material, *ids) for mesh, material in obj.parts]
        meshes, materials, labels, instances = zip(*parts, strict=True)
        self._materials = list(dict.fromkeys(materials))
        material_ids = [*map(self._materials.index, materials)]
        face_counts = [len(mesh.faces) for mesh in meshes]
        face_ids = np.column_stack([material_ids, labels, instances]).repeat(face_counts, axis=0)
        sky_ids = [len(self._materials), 0, 0]  # Last, so that face index -1 selects it.
        self._face_ids = np.vstack([face_ids, sky_ids]).T.astype(np.int32, order="C")
        mesh = merge_meshes(meshes)
        a, b, c = mesh.vertices[mesh.faces.T]
        normals = np.vstack([np.cross(b - a, c - a), np.zeros(3)])
        lengths = np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-20)
        self._normals = (normals / lengths).astype(np.float32)
        self._scene = _load_plugin({"type": "scene", "all": _make_shape(mesh)})

    def render_gbuffer(self, viewpoint: Viewpoint, size: Size) -> GeometryBuffer:
        """Render the G-buffer."""
        faces, depth, _ = self._cast_rays(viewpoint, size)
        _, labels, instances = self._face_ids[:, faces]
        valid_depth = np.where(faces < 0, np.float32("nan"), depth)
        return GeometryBuffer(valid_depth, labels.astype(np.uint8), instances.astype(np.uint16))

    def render_auxiliary(self, viewpoint: Viewpoint, size: Size) -> AuxiliaryBuffers:
        """Render albedo, normals and positions with 2x2 supersampling."""
        faces, depth, uvs = self._cast_rays(viewpoint, (2 * size[0], 2 * size[1]))
        albedos = [*(material.albedo for material in self._materials), np.ones(3)]
        shape = TEXTURE_SIZE, TEXTURE_SIZE, 3
        atlas = np.array([np.broadcast_to(albedo, shape) for albedo in albedos], np.float32)
        material_ids = self._face_ids[0].take(faces)
        tile_sizes = [*(material.tile_size for material in self._materials), 1]
        scales = (TEXTURE_SIZE / np.array(tile_sizes, np.float32)).take(material_ids)
        texels = np.floor(uvs * scales[..., None]).astype(np.int32) % TEXTURE_SIZE
        indices = (material_ids * TEXTURE_SIZE + texels[..., 1]) * TEXTURE_SIZE + texels[..., 0]
        return AuxiliaryBuffers(
            resize(atlas.reshape(-1, 3).take(indices, axis=0), size),
            resize(self._normals.take(faces, axis=0), size),
            viewpoint.unproject_depth(resize(depth, size)).astype(np.float32),
        )

    def _cast_rays(self, viewpoint: Viewpoint, size: Size) -> tuple[NDArray[np.intp], Map, Values]:
        """Return the face index (-1 for a miss), z depth and UVs at each pixel centre."""
        center_sampler = {"type": "stratified", "sample_count": 1, "jitter": False}
        integrator = {"type": "aov", "aovs": "f:prim_index,d:depth,t:uv"}  # Each AOV costs time.
        # The four AOV channels follow the film's RGB channels.
        aovs = _render_scene(self._scene, viewpoint, size, center_sampler, integrator)[..., 3:]
        faces = np.where(aovs[..., 1] > 0, aovs[..., 0], -1).astype(np.intp)
        # Mitsuba's depth is the length of a ray that starts on the near plane.
        depth = (
            aovs[..., 1] / compute_ray_lengths(viewpoint.get_camera(size).matrix, size) + NEAR_PLANE
        )
        return faces, depth, aovs[..., 2:]


def trace_radiance(scene: Scene, viewpoint: Viewpoint, size: Size) -> Values:
    """Path trace `scene` at a low sample count. Return noisy linear RGB, (H, W, 3)."""
    meshes = defaultdict(list)
    for obj in scene.objects:
        for mesh, material in obj.parts:
            meshes[material].append(mesh)
    shapes = {
        f"shape_{index}": _make_shape(merge_meshes(meshes[material]), material)
        for index, material in enumerate(meshes)
    }
    has_mirror = any(material.bsdf == "mirror" for material in meshes)
    bounces = MIRROR_BOUNCES if has_mirror else DIFFUSE_BOUNCES
    return _render_scene(
        _load_plugin({"type": "scene", **shapes, **_make_emitters(scene)}),
        viewpoint,
        size,
        {"type": "multijitter", "sample_count": SAMPLES_PER_PIXEL},
        {"type": "path", "max_depth": 1 + bounces, "rr_depth": DIFFUSE_BOUNCES + 1},
    )


@cache
def _import_mitsuba() -> Any:
    mitsuba = import_extra("mitsuba", extra="render")
    mitsuba.set_variant("scalar_rgb")
    mitsuba.set_log_level(mitsuba.LogLevel.Error)
    return mitsuba


def _load_plugin(description: dict[str, Any]) -> Any:
    return _import_mitsuba().load_dict(description, parallel=False, optimize=False)


def _render_scene(
    scene: Any,
    viewpoint: Viewpoint,
    size: Size,
    sampler: dict[str, Any],
    integrator: dict[str, Any],
) -> Values:
    sensor = {
        "type": "perspective",
        "fov": viewpoint.fov_degrees,
        "fov_axis": "x",
        "near_clip": NEAR_PLANE,
        "to_world": _import_mitsuba().ScalarTransform4f((viewpoint.pose @ FROM_MITSUBA).tolist()),
        "sampler": sampler,
        "film": {
            "type": "hdrfilm",
            "width": size[1],
            "height": size[0],
            "rfilter": {"type": "box"},
        },
    }
    # The default block size depends on the core count, and the random numbers depend on it.
    renderer = _load_plugin(integrator | {"block_size": 32})
    return np.array(renderer.render(scene, _load_plugin(sensor), seed=0), np.float32)


def _make_shape(mesh: Mesh, material: Material | None = None) -> Any:
    properties = _import_mitsuba().Properties()
    if material:
        properties["bsdf"] = _make_bsdf(material)
        if material.emission:
            emitter = {"type": "area", "radiance": _make_rgb(material.emission * material.albedo)}
            properties["emitter"] = _load_plugin(emitter)
    shape = _import_mitsuba().Mesh(properties)
    uvs = mesh.uvs / (material.tile_size if material else 1)
    shape.from_fields(
        faces=mesh.faces.astype(np.uint32),
        positions=mesh.vertices.astype(np.float32),
        texcoords=uvs.astype(np.float32),
    )
    return shape


def _make_bsdf(material: Material) -> Any:
    if material.albedo.ndim == 1:
        albedo = _make_rgb(material.albedo)
    else:
        bitmap = _import_mitsuba().Bitmap(material.albedo.astype(np.float32))
        albedo = {"type": "bitmap", "bitmap": bitmap, "raw": True}
    bsdf = {"type": "diffuse", "reflectance": albedo}
    if material.bsdf == "mirror":
        bsdf = {"type": "conductor", "material": "none", "specular_reflectance": albedo}
    return _load_plugin({"type": "twosided", "side": bsdf})


def _make_emitters(scene: Scene) -> dict[str, Any]:
    lights: dict[str, Any] = {
        f"light_{index}": {
            "type": "point",
            "position": light.position.tolist(),
            "intensity": _make_rgb(light.intensity),
        }
        for index, light in enumerate(scene.lights)
    }
    if daylight := scene.daylight:
        lights["sky"] = {"type": "constant", "radiance": _make_rgb(daylight.sky)}
        sun = {"direction": daylight.direction.tolist(), "irradiance": _make_rgb(daylight.sun)}
        lights["sun"] = {"type": "directional", **sun}
    return lights


def _make_rgb(color: Floats) -> dict[str, Any]:
    return {"type": "rgb", "value": color.tolist()}
