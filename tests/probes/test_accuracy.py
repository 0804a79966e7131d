"""The accuracy probe: alignment, protocols, invalid data and sparse ground truth."""

from pathlib import Path

import numpy as np
import pytest
from fakes import (
    bent,
    exact,
    far,
    get_finding,
    get_value,
    make_decoding_model,
    make_depth_millimetres,
    read_metres,
    run_probe,
    write_depth_set,
)
from PIL import Image

import veridical
from veridical import Camera, InputError
from veridical.probes import Prediction, Sample
from veridical.probes.accuracy.protocol import (
    ProtocolOptions,
    find_protocol,
    load_builtin_protocols,
)
from veridical.probes.accuracy.scoring import align_prediction, make_scoring_view

pytestmark = pytest.mark.usefixtures("skip_report")

CAMERA_TOML = "camera = { fx = 100, fy = 100, cx = 63.5, cy = 47.5 }"
MEASURED_PIXELS = [(5, 5), (120, 90), (60, 20), (100, 60)]


def run_accuracy(models, data, limit=2, **options):
    return run_probe(models, data, "accuracy", limit=limit, **options)


def align_row(values, ground_truth, output, alignment, **options):
    """Align a prediction to its ground truth, each given as a row that is repeated 4 times."""
    values, ground_truth = (np.array([row] * 4, np.float32) for row in (values, ground_truth))
    prediction = Prediction(values, output)
    return align_prediction(prediction, ground_truth, ProtocolOptions(**options), alignment)


def make_flat_sample(size, **fields):
    return Sample(np.zeros((*size, 3), np.uint8), depth=np.ones(size, np.float32), **fields)


def write_distances(header="image,x,y,distance_m", line_format="{name},{x},{y},{metres:.5f}"):
    """Write the true ray lengths at `MEASURED_PIXELS` to points.csv. Return the data options."""
    lines = [header]
    for x, y in MEASURED_PIXELS:
        metres = (
            make_depth_millimetres(0)[y, x]
            / 1000
            * np.hypot(np.hypot(x - 63.5, y - 47.5), 100)
            / 100
        )
        comma_cm = f"{metres * 100:.2f}".replace(".", ",")
        lines.append(line_format.format(name="00.png", x=x, y=y, metres=metres, comma_cm=comma_cm))
    Path("points.csv").write_text("\n".join(lines))
    return {"data.points": "points.csv", "data.focal_pixels": 100, "limit": None}


@pytest.mark.parametrize(
    ("transform", "output", "alignment"),
    [
        (lambda z: 40 / z + 7, "disparity", "disparity"),
        (lambda z: 0.1 * z - 5, "depth", "depth"),
        (lambda z: 9 * z, "scaled-depth", "median"),
        (lambda z: z, "metres", "none"),
    ],
)
def test_output_kind_selects_alignment(rooms, transform, output, alignment):
    run = run_accuracy(make_decoding_model(transform, output), rooms)
    assert get_value(run, "abs_rel") < 1e-5
    assert get_value(run, "delta1") == get_value(run, "boundary_f1") == pytest.approx(1)
    assert get_value(run, "floored_share") == 0
    assert run.rows("accuracy").alignment[0] == alignment
    assert run.rows("accuracy").aligned[0] in get_finding(run, "abs_rel").sentence


@pytest.mark.usefixtures("with_report")
def test_metric_model_is_scored_raw_and_median_scaled(rooms):
    run = run_accuracy({"far": far, "exact": exact}, rooms)
    assert get_value(run, "abs_rel", "far") == pytest.approx(0.2)
    assert get_value(run, "rmse_log", "far") == pytest.approx(np.log(1.2))
    assert get_value(run, "abs_rel", "far", alignment="median", intrinsics="none") < 1e-6
    assert get_value(run, "abs_rel", "far", versus="exact") == pytest.approx(0.2)
    assert "<td>median, none</td>" in run.report.read_text()


def test_metric_model_is_scored_with_and_without_intrinsics(tmp_path):
    @veridical.depth_model(output="metres")
    def optional(image, camera=None):
        return read_metres(image) * (camera.fx if camera else 150) / 100

    @veridical.depth_model(output="metres")
    def required(image, camera):
        return read_metres(image) * camera.fx / 100

    run = run_accuracy(
        [optional, required], write_depth_set(tmp_path / "set", 2, extra_manifest=CAMERA_TOML)
    )
    assert get_value(run, "abs_rel", "optional") == pytest.approx(0.5)
    assert get_value(run, "abs_rel", "optional", alignment="none", intrinsics="true") < 1e-6
    assert get_value(run, "abs_rel", "required") < 1e-6
    assert [model.passes.made for model in run.record.models] == [4, 2]


def test_metrics_are_means_of_per_image_means_over_valid_pixels(tmp_path):
    root = write_depth_set(tmp_path / "set", 2)
    with_holes = make_depth_millimetres(1)
    with_holes[:60] = 0
    Image.fromarray(with_holes).save(root / "depth/01.png")
    run = run_accuracy(make_decoding_model(lambda z: z + 0.5, "metres"), root)
    per_image = [
        np.mean(500 / depth[depth > 0]) for depth in (make_depth_millimetres(0), with_holes)
    ]
    assert get_value(run, "abs_rel") == pytest.approx(np.mean(per_image))


def test_unknown_depth_unit_reports_only_scale_free_metrics(tmp_path):
    root = write_depth_set(tmp_path / "set", 2, unit='"unknown"')
    run = run_accuracy(far, root)
    assert not {"rmse", "sq_rel"} & {*run.findings.name, *run.rows("accuracy")}
    assert get_value(run, "abs_rel") < 1e-6
    with pytest.raises(InputError, match="the ground truth has no unit"):
        run_accuracy(far, root, alignment="none")


def test_relative_model_without_alignment_raises(rooms):
    with pytest.raises(InputError, match="but it predicts disparity"):
        run_accuracy(bent, rooms, alignment="none")


def test_negative_fitted_scale_is_model_failure(rooms):
    run = run_accuracy(make_decoding_model(lambda z: z, "disparity"), rooms, limit=1)
    assert get_value(run, "abs_rel") is None
    assert "negative fitted scale" in get_finding(run, "failure_rate").sentence


def test_alignment_override_is_applied_and_recorded(rooms):
    run = run_accuracy(
        make_decoding_model(lambda z: 1 / z + 0.3, "disparity"), rooms, alignment="depth"
    )
    assert get_value(run, "abs_rel") > 0.02
    assert "but with alignment=depth" in run.record.probes[0].setting


@pytest.mark.parametrize(
    ("options", "expected_max_depth"),
    [
        ({}, 16),
        ({"floor": "farthest"}, 8),
        ({"floor": "cap", "max_depth": 10}, 10),
        ({"floor": "fixed"}, 1000),
    ],
)
def test_negative_aligned_disparity_is_floored_and_counted(options, expected_max_depth):
    ground_truth = [1, 2, 4, 8] * 50
    disparity = [*1 / np.array(ground_truth[:-1]), -1]
    aligned = align_row(disparity, ground_truth, "disparity", "disparity", **options)
    assert aligned.depth.max() == pytest.approx(expected_max_depth)
    assert aligned.floored_fraction >= 1 / 200


def test_max_depth_masks_ground_truth_and_clips_after_alignment():
    aligned = align_row([100, 200, 300, 2000], [1, 2, 3, 20], "depth", "depth", max_depth=10)
    assert aligned.ground_truth[:4].tolist() == [1, 2, 3, 1]
    np.testing.assert_allclose(aligned.depth, aligned.ground_truth, rtol=1e-5)


def test_marigold_diode_range_clips_only_prediction():
    options = load_builtin_protocols()["marigold-diode"].options.model_dump(exclude={"alignment"})
    aligned = align_row([0.3, 2, 3], [0.3, 2, 3], "metres", "none", **options)
    assert (aligned.ground_truth[0], aligned.depth[0]) == pytest.approx((0.3, 0.6))


def test_fit_positive_excludes_zero_disparity_from_fit_but_scores_it():
    disparity, ground_truth = [1, 0.5, 0.25, 0], [1, 2, 4, 2]
    aligned = align_row(disparity, ground_truth, "disparity", "disparity", fit_positive=True)
    assert (aligned.fit.scale, aligned.fit.shift) == pytest.approx((1, 0))
    assert len(aligned.ground_truth) == 16


def test_outlier_biases_least_squares_but_not_weighted_l1():
    inliers = [1, 2, 3, 4, 5]
    assert align_row([*inliers, 60], [*inliers, 6], "depth", "depth").fit.scale < 0.1
    values, ground_truth = [*inliers * 9, 6.9], [*inliers * 9, 6]
    robust = align_row(values, ground_truth, "depth", "depth", solver="weighted-l1")
    assert robust.fit.scale == pytest.approx(1)


def test_stride_subsamples_scored_pixels():
    aligned = align_row(range(1, 41), range(1, 41), "metres", "none", stride=4)
    assert aligned.ground_truth[:3].tolist() == [1, 5, 9]


def test_fit_columns_subsamples_fitted_pixels():
    assert align_row([1, 9, 2, 9], [1, 5, 2, 5], "depth", "depth", fit_columns=2).fit.scale == 1


def test_far_ratio_masks_distant_ground_truth():
    aligned = align_row([1, 2, 3, 4], [1, 2, 3, 5000], "metres", "none", far_ratio=1000)
    assert aligned.ground_truth.max() == 3


@pytest.mark.parametrize(
    ("protocol", "size", "expected_input_size", "expected_bounds"),
    [
        ("paper-nyu", (480, 640), (480, 640), (45, 471, 41, 601)),
        ("kitti-garg", (375, 1242), (375, 1242), (153, 371, 44, 1197)),
        ("kitti-bts", (375, 1242), (352, 1216), (153 - 23, 371 - 23, 44 - 13, 1197 - 13)),
        ("kitti-zoedepth", (375, 1242), (352, 1216), (143, 349, 43, 1172)),
        ("marigold-kitti", (375, 1242), (352, 1216), (117, 321, 43, 1172)),
        ("booster", (400, 800), (100, 200), (0, 100, 0, 200)),
    ],
)
def test_protocol_uses_published_crops(protocol, size, expected_input_size, expected_bounds):
    options = load_builtin_protocols()[protocol].options
    view = make_scoring_view(make_flat_sample(size), options, scale_free=False)
    y, x = np.nonzero(view.ground_truth == 1)
    assert view.image.shape[:2] == expected_input_size
    assert (y.min(), y.max() + 1, x.min(), x.max() + 1) == expected_bounds


def test_kitti_input_crop_shifts_principal_point():
    sample = make_flat_sample((375, 1242), camera=Camera(720, 720, 610, 173))
    view = make_scoring_view(sample, ProtocolOptions(input_crop="kitti"), scale_free=False)
    assert view.camera == Camera(720, 720, 597, 150)


def test_protocol_resolves_from_group_dataset_name_or_file(rooms):
    assert find_protocol("marigold", "kitti").name == "marigold-kitti"
    assert find_protocol("nyu", None).name == "paper-nyu"
    Path("mine.toml").write_text('about = "Near range"\nmax_depth = 3\n')
    near, plain = run_accuracy(far, rooms, protocol="mine.toml"), run_accuracy(far, rooms)
    assert 0 < near.rows("accuracy").pixels[0] < plain.rows("accuracy").pixels[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "paper"}, "choose the paper protocol that fits this data: paper-nyu"),
        ({"protocol": "marigold-nuy"}, "did you mean marigold-nyu"),
        ({"protocol": "mine.toml"}, "mine.toml: max_dept is not an option"),
        ({"protocol": "nyu"}, "for 640x480 images, not 128x96"),
        ({"crop": "garg,eigen"}, "accuracy.crop"),
        ({"depth": "filled"}, "has no filled depth"),
        ({"warp": "64x48"}, "needs the camera"),
        ({"data.focal_pixels": 18}, "data.focal_pixels: a focal length of 18 .* not millimetres"),
    ],
)
def test_invalid_option_raises(rooms, options, message):
    Path("mine.toml").write_text("max_dept = 3")
    with pytest.raises(InputError, match=message):
        run_accuracy(exact, rooms, **options)


def test_filled_dataset_records_filled_and_rejects_raw(tmp_path):
    root = write_depth_set(tmp_path / "set", 1, extra_manifest="depth_filled = true")
    assert run_accuracy(exact, root).record.probes[0].options["depth"] == "filled"
    with pytest.raises(InputError, match="only filled depth"):
        run_accuracy(exact, root, depth="raw")


def test_focal_length_in_millimetres_raises_with_manifest_path(tmp_path):
    root = write_depth_set(tmp_path / "set", 1, extra_manifest=CAMERA_TOML.replace("100", "4.2"))
    with pytest.raises(InputError, match=r"dataset\.toml: camera: a focal length of 4\.2"):
        run_accuracy(exact, root)


def test_missing_image_and_empty_depth_are_listed_as_skipped(tmp_path):
    root = write_depth_set(tmp_path / "set", 3)
    (root / "rgb/01.png").unlink()
    Image.fromarray(0 * make_depth_millimetres(2)).save(root / "depth/02.png")
    run = run_accuracy(exact, root, limit=None)
    assert {skipped.unit: skipped.reason for skipped in run.record.skipped} == {
        "01": "01.png in depth has no image",
        "02": "has ground truth at fewer than 10 scored points",
    }


@pytest.mark.parametrize("orientation", [3, 6])
def test_exif_rotated_image_with_depth_raises(tmp_path, orientation):
    root, exif = write_depth_set(tmp_path / "set", 1), Image.Exif()
    exif[0x0112] = orientation
    Image.open(root / "rgb/00.png").save(root / "rgb/00.png", exif=exif)
    with pytest.raises(InputError, match="EXIF"):
        run_accuracy(exact, root)


def test_corrupt_depth_is_skipped_only_by_probes_that_read_it(tmp_path):
    root = write_depth_set(tmp_path / "set", 2)
    (root / "depth/01.png").write_text("corrupt")
    run = veridical.audit(bent, root)
    assert [(skipped.unit, skipped.probe) for skipped in run.record.skipped] == [("01", "accuracy")]


def test_data_without_depth_lists_accuracy_as_not_run(few_photos):
    assert "depth" in veridical.audit(bent, few_photos, limit=1).record.not_run["accuracy"]
    frames_without_depth = {"data.frames": "0:10"}
    assert "accuracy" in veridical.audit(bent, limit=1, options=frames_without_depth).record.not_run


@pytest.mark.parametrize(
    "csv_format",
    [
        (),
        ("Kitchen\n\nPhoto;X;Y;Distance (cm);Note", "0;{x};{y};{comma_cm};\n;;;;"),
        ("x\ty\tdistance\tfile", "{x}\t{y}\t{metres} m\t00.PNG"),
    ],
)
def test_sparse_distances_are_converted_from_ray_length_to_depth(rooms, csv_format):
    run = run_accuracy(far, rooms / "rgb", **write_distances(*csv_format))
    assert get_value(run, "abs_rel") == pytest.approx(0.2, abs=1e-4)
    assert get_value(run, "boundary_f1") is None
    assert (run.rows("accuracy").pixels[0], len(run.record.skipped)) == (4, 9)


def test_sparse_points_are_scored_leave_one_out(rooms):
    depths = np.array([make_depth_millimetres(0)[y, x] / 1000 for x, y in MEASURED_PIXELS])
    values = depths**1.2
    held_out = [
        np.polyval(np.polyfit(np.delete(values, index), np.delete(depths, index), 1), values[index])
        for index in range(4)
    ]
    run = run_accuracy(
        make_decoding_model(lambda z: z**1.2, "depth"), rooms / "rgb", **write_distances()
    )
    expected = np.mean(abs(held_out - depths) / depths)
    assert get_value(run, "abs_rel") == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,x,y,distance\n00,1,1,2", "line 2: 2 has no known unit"),
        ("image;x;y;distance_mm\n00;1;1;1,250", "line 2: 1,250 could be thousands"),
        ("image,x,y,distance_m\n00,1,1,2,5", "line 2: more cells"),
        ("image,x,y,distance_m\n\n77,1,1,2", "line 3: no unique image matches '77'"),
        ("image,x,y,distance_m\n00,500,1,2", "line 2: .500, 1. is outside its 128x96 image"),
        ("image,x,y,distance_m\n00,1,1,-2", "line 2: '-2' is not a number"),
        ("image,x,y\n00,1,1", "needs a header row"),
    ],
)
def test_invalid_points_file_raises_with_line_number(rooms, text, message):
    options = write_distances()
    Path("points.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        run_accuracy(far, rooms / "rgb", **options)


def test_sparse_distances_require_intrinsics_but_depths_do_not(rooms):
    options = write_distances() | {"data.focal_pixels": None}
    with pytest.raises(InputError, match=r"data\.fov_degrees"):
        run_accuracy(far, rooms / "rgb", **options)
    Path("points.csv").write_text(
        f"image,x,y,depth_mm\n00,5,5,{make_depth_millimetres(0)[5, 5]}\n"
        f"00,9,9,{make_depth_millimetres(0)[9, 9]}"
    )
    assert get_value(run_accuracy(far, rooms / "rgb", **options), "abs_rel") == pytest.approx(0.2)
