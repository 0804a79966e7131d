import cv2
import numpy as np
import pytest

import veridical
from veridical.data.builtin import RENDERED_DIRECTORY
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.data.sample import Sample
from veridical.data.synthetic import panels, renderer
from veridical.data.synthetic.materials import make_solid
from veridical.data.synthetic.meshes import make_box, make_span, make_transform, make_xy_quad
from veridical.data.synthetic.rendered_view import RenderedView
from veridical.data.synthetic.scene import LABELS, PointLight, Scene, SceneObject, Viewpoint
from veridical.geometry.two_view import CameraPair
from veridical.metrics.illusion import find_changed_region, find_unchanged_region

ALL_LAYERS = {"depth", "labels", "instances", "pose", "depicted_depth", "twin", "pairs"}

type Samples = dict[str, Sample]


def load_samples(directory) -> Samples:
    units = open_dataset(directory, DataOptions()).units
    return {unit.name: unit.load(ALL_LAYERS) for unit in units}


def select_illusions(samples: Samples) -> list[Sample]:
    return [
        sample
        for sample in samples.values()
        if "twin" in sample.related and sample.related["twin"].record.role == "illusion"
    ]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """The samples of one small scene of each kind."""
    root = tmp_path_factory.mktemp("scenes")
    directories = veridical.render(root, "all", size="96x72", scenes=1, progress=False)
    return {directory.name.split("-")[0]: load_samples(directory) for directory in directories}


@pytest.fixture(scope="module")
def bundled_samples():
    return load_samples(RENDERED_DIRECTORY)


def test_plane_has_analytic_depth_and_lambertian_radiance():
    wall = SceneObject.create(
        "wall", (make_solid(0.5), [make_xy_quad(make_span(9), make_span(9), 0)])
    )
    viewpoint = Viewpoint(np.array([1.0, 0.5, 3]), np.zeros(3), 60)
    scene = Scene((wall,), (PointLight(np.array([0, 0, 2.0]), np.full(3, 8 * np.pi)),))
    view = RenderedView.from_scene(scene, viewpoint, (48, 64))
    y, x = np.mgrid[:48, :64]
    focal = 32 / np.tan(np.radians(30))
    rays = np.dstack([(x - 31.5) / focal, (y - 23.5) / focal, 1 + 0 * x]) @ viewpoint.pose[:3, :3].T
    assert view.depth == pytest.approx(-3 / rays[..., 2], rel=1e-5)
    center_radiance = RenderedView.from_scene(scene, viewpoint, (240, 320)).radiance[120, 160]
    assert center_radiance == pytest.approx([1, 1, 1], abs=0.04)
    assert (view.gbuffer.labels == LABELS.index("wall")).all()
    assert not view.gbuffer.instances.any()


def test_unfolded_reflections_match_path_traced_mirrors():
    """The path tracer reflects rays between the mirrors, independently of the unfolding."""
    lamp = SceneObject.create(
        "lamp", (make_solid(1, emission=1), [make_xy_quad((0.2, 0.5), (-0.1, 0.2), 1)])
    )
    occluder = SceneObject.create(
        "box", (make_solid(0), [make_box((0.2, 0.5), (-0.1, 0.2), (0.99, 0.995))])
    )
    near_mirror = SceneObject.create(
        "mirror", (panels.MIRROR, [make_xy_quad(make_span(9), make_span(9), 0)])
    )
    far_mirror, room = near_mirror.transform(make_transform(z=3)), Scene((occluder, lamp))
    viewpoint, size = Viewpoint(np.array([-0.3, 0.4, 2.5]), np.array([0, 0.2, 0]), 70), (192, 256)
    radiance = renderer.trace_radiance(room.merge(near_mirror, far_mirror), viewpoint, size)[..., 1]
    gbuffer = renderer.RayCaster(panels.unfold_reflections(room, 3, far_mirror)).render_gbuffer(
        viewpoint, size
    )
    # The lamp faces the far mirror, so it is visible directly and after 2, 4 and 6 bounces.
    z, is_lamp = (
        viewpoint.unproject_depth(gbuffer.depth)[..., 2],
        gbuffer.labels == LABELS.index("lamp"),
    )
    for bounce_count in (0, 2, 4):
        mask = np.isclose(z, 1 - 3 * bounce_count, atol=0.002) & is_lamp
        assert mask.sum() > 10
        assert np.median(radiance[mask]) == pytest.approx(0.89**bounce_count, rel=0.15)


@pytest.mark.parametrize(
    ("kind", "source_name", "target_name"),
    [("views", "view-1", "view-2"), ("zoom", "dolly-1", "zoom-2")],
)
def test_depth_is_consistent_between_views(
    scenes: dict[str, Samples], kind, source_name, target_name
):
    source, target = scenes[kind][source_name], scenes[kind][target_name]
    cameras = CameraPair(source.camera, target.camera, np.linalg.inv(target.pose) @ source.pose)
    matches = cameras.reproject_depth(source.depth, target.size)
    # Inverse depth is linear on a plane, so bilinear sampling is exact only there.
    is_curved = np.abs(cv2.Laplacian(1 / target.depth, cv2.CV_32F)) > 1e-4
    is_planar = matches.is_visible & (matches.warp_backward(is_curved.astype(np.float32)) == 0)
    error = np.abs(1 / matches.warp_backward(1 / target.depth) / matches.depth - 1)
    instances = matches.warp_backward(target.instances.astype(np.float32), nearest=True)
    is_inlier = is_planar & (error < 0.02)
    is_covisible = is_inlier & (instances == source.instances)
    assert is_covisible.mean() > 0.3
    assert is_covisible.sum() > 0.99 * is_inlier.sum()
    # The remaining pixels are in grooves, such as between drawers, that only one view sees.
    assert np.mean(error[is_covisible] < 0.001) > 0.995
    assert source.instances[is_covisible].any()


def test_zoom_changes_focal_length_and_dolly_preserves_wall_size(scenes: dict[str, Samples]):
    wide, telephoto, dolly = (scenes["zoom"][name] for name in ("zoom-1", "zoom-2", "dolly-1"))
    assert telephoto.camera.fx == pytest.approx(2 * wide.camera.fx)
    assert np.array_equal(telephoto.pose, wide.pose)
    magnification = telephoto.camera.fx / telephoto.pose[2, 3]
    assert dolly.camera.fx / dolly.pose[2, 3] == pytest.approx(magnification)


def test_street_depth_reaches_40_to_60_metres(scenes: dict[str, Samples]):
    street = scenes["street"]["view"]
    assert 40 < np.nanmax(street.depth) < 60
    assert np.array_equal(np.isnan(street.depth), street.labels == 0)


def test_mirror_depth_is_planar_and_depicted_depth_is_farther(scenes: dict[str, Samples]):
    (sample,) = scenes["mirror"].values()
    mask = sample.labels == LABELS.index("mirror")
    points = sample.camera.backproject_depth(sample.depth)[mask].astype(float)
    assert mask.mean() > 0.01
    assert np.linalg.svd(points - points.mean(axis=0))[1][-1] / len(points) ** 0.5 < 0.001
    assert np.median((sample.depicted_depth - sample.depth)[mask]) > 0.3
    assert np.array_equal(sample.depicted_depth[~mask], sample.depth[~mask], equal_nan=True)


def test_panel_variants_have_equal_depth_and_farther_depicted_depth(scenes: dict[str, Samples]):
    samples = scenes["panel"]
    for name, sample in samples.items():
        np.testing.assert_allclose(
            sample.depth, samples["matte"].depth, rtol=0, atol=0.002, equal_nan=False
        )
        label = {"matte": "panel", "facing-mirrors": "mirror"}.get(name, name)
        mask = find_changed_region(sample.depth, sample.depicted_depth)
        assert np.mean(sample.labels[mask] == LABELS.index(label)) > 0.99
        assert (sample.depicted_depth[mask] > sample.depth[mask]).all()
    single_mirror_depth = np.nanmax(samples["mirror"].depicted_depth)
    assert np.nanmax(samples["facing-mirrors"].depicted_depth) > single_mirror_depth


@pytest.mark.parametrize("kind", ["alcove", "anamorphic", "mask", "ames", "forced"])
def test_counterpart_image_matches_only_from_design_viewpoint(scenes: dict[str, Samples], kind):
    differences = {}
    for sample in select_illusions(scenes[kind]):
        record = sample.related["twin"].record
        counterpart = scenes[kind][record.twin]
        mask = find_changed_region(sample.depth, sample.depicted_depth)
        assert np.array_equal(sample.pose, counterpart.pose)
        assert mask.sum() > 50
        assert find_unchanged_region(sample.depth, sample.depicted_depth).mean() > 0.4
        differences[record.meaning] = cv2.absdiff(sample.image, counterpart.image)[mask].mean()
        if record.meaning == "prior":
            assert np.mean(np.abs(sample.depicted_depth / counterpart.depth - 1) < 0.002) > 0.995
    tolerance = differences["error"] if kind == "mask" else 1e-9
    assert differences["prior"] < tolerance <= differences["error"]


def test_bundled_counterpart_records_match_newly_rendered_ones(
    scenes: dict[str, Samples], bundled_samples: Samples
):
    for name, sample in bundled_samples.items():
        if "twin" in sample.related:
            expected = scenes[name.partition("-")[0]][name.partition("/")[2]]
            assert sample.related["twin"].record == expected.related["twin"].record


def test_ordinal_pairs_follow_depth_and_are_balanced_in_image_height(bundled_samples: Samples):
    samples = select_illusions(bundled_samples)
    assert len(samples) == 14
    for sample in samples:
        assert sorted(pair.closer for pair in sample.pairs) == ["a", "a", "b", "b"]
        lower_is_closer_count = 0
        for pair in sample.pairs:
            points = [pair.a, pair.b] if pair.closer == "a" else [pair.b, pair.a]
            (near_x, near_y), (far_x, far_y) = np.array(points, int)
            assert sample.depth[far_y, far_x] > 1.055 * sample.depth[near_y, near_x]
            if pair.misleading:
                assert sample.depicted_depth[near_y, near_x] > sample.depicted_depth[far_y, far_x]
            lower_is_closer_count += near_y > far_y
        assert lower_is_closer_count == 2
