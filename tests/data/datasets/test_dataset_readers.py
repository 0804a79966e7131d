"""Each dataset reader, on small synthetic files in the documented layout and on real files."""

import json
import tarfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import scipy.io
from fakes import encode_depth_image, far, get_finding, make_depth_millimetres, make_scene_image
from PIL import Image, PngImagePlugin

import veridical
from veridical import Camera, InputError, Skip
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.data.sample import Dataset, Sample
from veridical.geometry.projection import project_to_depth_map

pytestmark = pytest.mark.usefixtures("skip_report")

ALL_LAYERS = {"depth", "filled_depth", "labels", "instances", "pose"}
SIZE = (48, 64)
IMAGE = make_scene_image(0, SIZE)
RAW_DEPTH = (1000 + np.arange(48 * 64).reshape(SIZE)).astype(np.uint16)
RAW_DEPTH[0, 0] = 0
LIDAR_SCAN = np.array([[5, 0, 0, 1], [-5, 0, 0, 1]], "<f4").tobytes()  # x is forward.


def write_file(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix == ".npy":
        np.save(path, content)
    elif path.suffix == ".hdf5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file["dataset"] = content
    else:
        Image.fromarray(content).save(path, compress_level=1)


def write_tar(directory, name):
    with tarfile.open(name, "w") as archive:
        archive.add(directory, ".")
    return name


def open_source(source, **options) -> Dataset:
    return open_dataset(source, DataOptions(**options))


def load_sample(source, index=0) -> Sample:
    return open_source(source).units[index].load(ALL_LAYERS)


def unproject_to_world(depth, camera, pose):
    """Return the world points, (N, 3), of the valid pixels, with their rows and columns."""
    rows, columns = np.nonzero(depth > 0)
    rays = np.linalg.inv(camera.matrix) @ [columns, rows, np.ones_like(rows)]
    return (pose[:3, :3] @ (rays * depth[rows, columns]) + pose[:3, 3:]).T, rows, columns


def test_nyu_matlab_file_is_transposed_and_split_indices_are_one_based():
    h5py = pytest.importorskip("h5py")
    with h5py.File("nyu_depth_v2_labeled.mat", "w", userblock_size=512) as file:
        file["images"] = np.stack([IMAGE.T] * 3)
        file["rawDepths"] = np.stack([RAW_DEPTH.T / 1000 * n for n in (1, 2, 3)]).astype("f4")
        file["depths"] = np.full((3, 64, 48), 7, "f4")
        file["labels"] = np.full((3, 64, 48), 2, "u2")
        strings = {"scenes": ["den_1", "den_1", "hall_2"], "names": ["book", "mirror"]}
        for key, texts in strings.items():
            references = []
            for index, text in enumerate(texts):
                codes = np.array([[ord(character)] for character in text], "u2")
                references.append(file.create_dataset(f"#refs#/{key}{index}", data=codes).ref)
            file.create_dataset(key, data=[references], dtype=h5py.ref_dtype)
    with pytest.raises(InputError, match=r"splits\.mat is missing"):
        open_source("nyu:.")
    scipy.io.savemat("splits.mat", {"testNdxs": np.array([[3]], "u2"), "trainNdxs": [[1], [2]]})

    dataset, sample = open_source("nyu:."), load_sample("nyu:nyu_depth_v2_labeled.mat")
    assert [(unit.name, unit.scene) for unit in dataset.units] == [("0003", "hall_2")]
    assert (dataset.expected_count, dataset.label_names[sample.labels[0, 0]]) == (654, "mirror")
    assert (sample.image == IMAGE).all()
    assert (sample.depth[1, 0], sample.filled_depth[0, 0]) == pytest.approx((3 * 1.064, 7))
    assert len(open_source("nyu:.", split="train").units) == 2


@pytest.mark.parametrize(
    ("image_path", "depth_path"),
    [
        ("test/den/rgb_00045.jpg", "test/den/sync_depth_00045.png"),
        ("test/den_0004/rgb_0001.png", "test/den_0004/depth_0001.png"),
        ("nyu2_test/00000_colors.png", "nyu2_test/00000_depth.png"),
    ],
)
def test_nyu_export_layouts_are_read_and_filled_depth_is_detected(image_path, depth_path):
    write_file(f"set/{image_path}", IMAGE)
    write_file(f"set/{depth_path}", RAW_DEPTH)
    write_file("set/train/a/rgb_0003.png", IMAGE)
    dataset = open_source("nyu:set")
    assert (len(dataset.units), dataset.depth_filled) == (1, False)
    assert load_sample("nyu:set").depth[0, 1] == pytest.approx(1.001)
    write_file(f"set/{depth_path}", RAW_DEPTH + 1)
    assert open_source("nyu:set").depth_filled


def test_marigold_archive_is_read_in_place_and_filled_depth_with_holes_is_ignored():
    with_holes = np.where(RAW_DEPTH % 3, RAW_DEPTH, 0).astype(np.uint16)
    for name, content in {"rgb": IMAGE, "depth": with_holes, "filled": with_holes}.items():
        write_file(f"set/test/den_0004/{name}_0001.png", content)
    dataset = open_source(f"marigold:{write_tar('set', 'nyu_labeled_extracted.tar')}")
    assert dataset.protocol == "marigold-nyu"
    assert (dataset.units[0].load({"depth"}).image == IMAGE).all()
    assert not dataset.provides("filled_depth")
    write_file("set/test/den_0004/filled_0001.png", RAW_DEPTH + 1)
    assert load_sample("nyu:set").filled_depth[0, 0] == pytest.approx(0.001)


def test_kitti_reports_expected_found_and_incomplete_frame_counts(command):
    drive, depth = "2011_09_26_drive_0002_sync", make_depth_millimetres(0, (375, 1242))
    paths = [f"2011_09_26/{drive}/image_02/data/{frame:010}.png" for frame in (69, 70, 71)]
    for path in paths:
        write_file(f"set/raw/{path}", encode_depth_image(depth))
    for camera in ("image_02", "image_03"):
        path = f"set/val/{drive}/proj_depth/groundtruth/{camera}/0000000069.png"
        write_file(path, np.round(depth * 0.256).astype(np.uint16))
    with pytest.raises(InputError, match="veridical fetch kitti-eigen"):
        open_source("kitti-eigen:set")
    split = "\n".join(f"{path} None 721.5" for path in paths)
    write_file("set/eigen_test_files_with_gt.txt", split)
    assert load_sample("kitti-eigen:set").camera.fx == 721.5
    calibration = "calib_time: 09-Jan-2012\nP_rect_02: 7.2e+02 0 610 45 0 720 173 0 0 0 1 0"
    write_file("set/raw/2011_09_26/calib_cam_to_cam.txt", calibration)
    assert load_sample("kitti-eigen:set").camera == Camera(720, 720, 610, 173)

    arguments = ["fakes:far", "--data", "kitti-eigen:set", "--probe", "accuracy", "--out", "run"]
    assert "652 expected, 1 found, 2 incomplete" in command("audit", *arguments)[1]
    assert get_finding(veridical.load_run("run"), "abs_rel").value == pytest.approx(0.2, abs=1e-3)
    benchmark = open_source("kitti-depth:set")
    assert (len(benchmark.units), [*benchmark.missing.values()]) == (1, ["has no image"])


def test_kitti_odometry_projects_lidar_and_converts_poses_to_color_camera():
    write_file("set/sequences/00/image_2/000001.png", IMAGE)
    write_file("set/sequences/00/velodyne/000001.bin", LIDAR_SCAN)
    calibration = "P2: 50 0 30 25 0 50 20 0 0 0 1 0\nTr: 0 -1 0 0 0 0 -1 0 1 0 0 0"
    write_file("set/sequences/00/calib.txt", calibration)
    write_file("set/poses/00.txt", "1 0 0 0 0 1 0 0 0 0 1 0\n1 0 0 0 0 1 0 0 0 0 1 9\n")
    sample = load_sample("kitti-odometry:set")
    assert (np.argwhere(sample.depth == 5).tolist(), np.nansum(sample.depth)) == ([[20, 35]], 5)
    assert sample.pose[:3, 3] == pytest.approx([-0.5, 0, 9])


def test_kitti_360_inverts_extrinsics_and_indexes_poses_by_frame():
    write_file("set/data_2d_raw/d/image_00/data_rect/0000000009.png", IMAGE)
    write_file("set/data_3d_raw/d/velodyne_points/data/0000000009.bin", LIDAR_SCAN)
    instances = (7000 + (RAW_DEPTH > 1001)).astype("u2")
    write_file("set/data_2d_semantics/train/d/image_00/instance/0000000009.png", instances)
    calibration = "R_rect_00: 1 0 0 0 1 0 0 0 1\nP_rect_00: 50 0 30 0 0 50 20 0 0 0 1 0"
    write_file("set/calibration/perspective.txt", calibration)
    write_file("set/calibration/calib_cam_to_velo.txt", "0 0 1 1 -1 0 0 0 0 -1 0 0")
    write_file("set/calibration/calib_cam_to_pose.txt", "image_00: 1 0 0 2 0 1 0 0 0 0 1 0")
    write_file("set/data_poses/d/poses.txt", "1 1 0 0 0 0 1 0 0 0 0 1 0\n9 1 0 0 5 0 1 0 0 0 0 1 0")
    sample = load_sample("kitti-360:set")
    assert (sample.depth[20, 30], sample.pose[0, 3]) == (4, 7)
    assert np.unique(sample.instances).tolist() == [0, 7001]


def test_eth3d_depth_is_raw_float32_and_poses_are_world_to_camera():
    depth = np.where(RAW_DEPTH, RAW_DEPTH / 1000, np.inf).astype("<f4")
    write_file("set/office/images/dslr_images/DSC_1.JPG", IMAGE)
    write_file("set/office/ground_truth_depth/dslr_images/DSC_1.JPG", depth.tobytes())
    cameras = "# id\n0 THIN_PRISM_FISHEYE 64 48 50 51 32 24 0.2 0.1"
    write_file("set/office/dslr_calibration_jpg/cameras.txt", cameras)
    poses = "# id\n1 0.70710678 0 0 0.70710678 1 0 0 0 dslr_images/DSC_1.JPG\n1 2 -1\n"
    write_file("set/office/dslr_calibration_jpg/images.txt", poses)
    for source in ("eth3d:set", f"marigold:{write_tar('set', 'eth3d.tar')}"):
        sample = load_sample(source)
        assert np.isnan(sample.depth[0, 0])
        assert sample.depth[1, 0] == np.float32(1.064)
        assert sample.camera == Camera(50, 51, 31.5, 23.5)
        assert sample.pose[:3, 3] == pytest.approx([0, 1, 0], abs=1e-6)


def test_diode_applies_validity_mask_and_reports_subsets_separately():
    depth, scales = make_depth_millimetres(0), {"indoors": 1, "outdoor": 1.2}
    for subset, scale in scales.items():
        stem = f"set/val/{subset}/scene_00001/scan_0000{len(subset)}/{subset}_0"
        ground_truth = depth / 1000 * scale
        ground_truth[:9] = 0.7
        write_file(f"{stem}.png", encode_depth_image(depth))
        write_file(f"{stem}_depth.npy", ground_truth[..., None])
        write_file(f"{stem}_depth_mask.npy", (ground_truth != 0.7).astype(float))
    run = veridical.audit(far, "diode:set", probes="accuracy")
    errors = [get_finding(run, "abs_rel", subset=subset).value for subset in scales]
    assert errors == pytest.approx([0.2, 0], abs=1e-6)
    assert open_source("diode:set", split="outdoor").expected_count == 446


def test_ibims_png_and_matlab_layouts_load_equal_samples():
    is_valid, is_opaque = RAW_DEPTH > 1100, RAW_DEPTH < 4000
    layers = {"rgb": IMAGE, "depth": RAW_DEPTH, "mask_invalid": is_valid, "mask_transp": is_opaque}
    for name, content in layers.items():
        write_file(f"png/{name}/lab_01.png", content)
    write_file("png/calib/lab_01.txt", "55,56,33,25")
    Path("mat").mkdir()
    layers |= {"depth": RAW_DEPTH / 65535 * 50, "calib": [[55, 0, 0], [0, 56, 0], [33, 25, 1]]}
    scipy.io.savemat("mat/lab_01.mat", {"data": layers})
    for sample in (load_sample("ibims:png"), load_sample("ibims:mat")):
        assert sample.depth[0, 1] == pytest.approx(1001 * 50 / 65535)
        assert (sample.ignore == ~(is_valid & is_opaque)).all()
        assert sample.camera == Camera(55, 56, 32, 24)


def test_booster_converts_disparity_to_metres():
    root = "set/train/balanced/Jar"
    write_file(f"{root}/camera_00/im0.png", IMAGE)
    write_file(f"{root}/disp_00.npy", np.where(RAW_DEPTH, 20, 0).astype("f4"))
    write_file(f"{root}/mask_cat.png", (RAW_DEPTH % 4).astype("u1"))
    storage = cv2.FileStorage(f"{root}/calib_00-02.xml", cv2.FILE_STORAGE_WRITE)
    storage.write("proj_matL", np.array([[500.0, 0, 32, 0], [0, 500, 24, 0], [0, 0, 1, 0]]))
    storage.write("baselineLR", 80.0)
    storage.release()
    sample = load_sample("booster:set")
    assert (sample.depth[1, 1], sample.labels[0, :4].tolist()) == (2, [1, 1, 2, 2])
    assert np.isnan(sample.depth[0, 0])


def test_middlebury_converts_disparity_to_metres():
    disparity = np.where(RAW_DEPTH, 20, 0).astype("<f4")
    write_file("set/PianoL/im0.png", IMAGE)
    write_file("set/PianoL/disp0GT.pfm", b"Pf\n64 48\n-1\n" + disparity[::-1].tobytes())
    write_file("set/PianoL/calib.txt", "cam0=[500 0 32; 0 500 24; 0 0 1]\ndoffs=5\nbaseline=100\n")
    assert load_sample("middlebury:set").depth[1, 1] == 2
    assert open_source("middlebury:set").units[0].scene == "Piano"


def test_scannet_is_resized_to_depth_resolution_and_invalid_pose_is_skipped():
    root = "set/scene0001_02"
    for index, pose in enumerate(["1 0 0 0 0 1 0 0 0 0 1 0 0 0 0 1", "-inf " * 16]):
        write_file(f"{root}/color/{index}.jpg", make_scene_image(0, (968, 1296)))
        write_file(f"{root}/depth/{index}.png", make_depth_millimetres(0, (480, 640)))
        write_file(f"{root}/label-filt/{index}.png", np.full((968, 1296), 2, "u2"))
        write_file(f"{root}/pose/{index}.txt", pose)
    intrinsics = "577 0 319 0\n0 578 242 0\n0 0 1 0\n0 0 0 1"
    write_file(f"{root}/intrinsic/intrinsic_depth.txt", intrinsics)
    write_file("set/scannetv2-labels.combined.tsv", "id\traw_category\tcategory\n2\tstool\tchair\n")
    dataset, sample = open_source("scannet:set"), load_sample("scannet:set")
    assert (sample.size, sample.camera.fx, dataset.units[0].scene) == ((480, 640), 577, "scene0001")
    assert dataset.label_names[sample.labels[0, 0]] == "chair"
    assert dataset.units[1].load({"depth"}).depth[0, 0] == 8
    with pytest.raises(Skip, match="tracking was lost"):
        dataset.units[1].load({"pose"})


def test_hypersim_ray_lengths_unproject_correctly_with_tilt_shift_camera():
    matrix = np.array([[0.58, 0, -0.07], [0, 0.43, 0.09], [0, 0.06, -1.0]])
    names = ",".join(f"M_cam_from_uv_{i}{j}" for i in range(3) for j in range(3))
    write_file(
        "set/metadata_camera_parameters.csv",
        "scene_name,settings_output_img_height,settings_output_img_width,"
        f"settings_units_info_meters_scale,{names}\nai_001_001,48,64,1,"
        + ",".join(map(str, matrix.ravel())),
    )
    root, ray_lengths = "set/ai_001_001", np.linspace(1, 70, 48 * 64).reshape(SIZE)
    rotation = cv2.Rodrigues(np.array([0.3, 0.2, 1]))[0]
    metadata = "parameter_name,parameter_value\nmeters_per_asset_unit,0.01"
    write_file(f"{root}/_detail/metadata_scene.csv", metadata)
    write_file(f"{root}/_detail/cam_00/camera_keyframe_positions.hdf5", [[100, 200, 300]])
    write_file(f"{root}/_detail/cam_00/camera_keyframe_orientations.hdf5", [rotation])
    prefix = f"{root}/images/scene_cam_00"
    write_file(f"{prefix}_geometry_hdf5/frame.0000.depth_meters.hdf5", ray_lengths)
    write_file(f"{prefix}_final_hdf5/frame.0000.color.hdf5", np.full((*SIZE, 3), 9, "f2"))
    sample = load_sample("hypersim:set")
    points, rows, columns = unproject_to_world(sample.depth, sample.camera, sample.pose)
    rays = matrix @ [(columns + 0.5) / 32 - 1, 1 - (rows + 0.5) / 24, np.ones_like(rows)]
    camera_points = rays / np.linalg.norm(rays, axis=0) * ray_lengths.ravel()
    expected = (rotation @ camera_points).T + np.array([1, 2, 3])
    np.testing.assert_allclose(points, expected, atol=1e-3)
    assert (sample.image == 204).all()


def test_tum_associates_streams_by_timestamp():
    root = "set/rgbd_dataset_freiburg2_desk"
    write_file(f"{root}/rgb.txt", "# time file\n1.00 rgb/a.png\n2.00 rgb/b.png\n")
    write_file(f"{root}/rgb/a.png", IMAGE)
    write_file(f"{root}/depth.txt", "0.9 depth/x.png\n1.01 depth/y.png\n")
    write_file(f"{root}/depth/y.png", RAW_DEPTH)
    write_file(f"{root}/groundtruth.txt", "# poses\n0.5 0 0 0 0 0 0 1\n1.012 1 2 3 0 0 1 0\n")
    sample = load_sample(f"tum:{root}")
    assert (sample.depth[0, 1], sample.camera.fx) == pytest.approx((1001 / 5000, 520.9))
    np.testing.assert_allclose(sample.pose[:3], [[-1, 0, 0, 1], [0, -1, 0, 2], [0, 0, 1, 3]])
    assert open_source("tum:set").missing == {"freiburg2_desk/b": "has no depth within 20 ms"}


def test_moge_depth_is_log_encoded_and_intrinsics_are_normalized():
    raw_depth, png_info = np.full(SIZE, 1, np.uint16), PngImagePlugin.PngInfo()
    raw_depth[0, :4] = 0, 65535, 65534, 32767
    png_info.add_text("near", "2")
    png_info.add_text("far", "8")
    write_file("NYUv2/.index.txt", "0001\n0002\n")
    write_file("NYUv2/0001/image.jpg", IMAGE)
    metadata = {"intrinsics": [[1, 0, 0.5], [0, 1.25, 0.5], [0, 0, 1]]}
    write_file("NYUv2/0001/meta.json", json.dumps(metadata))
    Image.fromarray(raw_depth).save("NYUv2/0001/depth.png", pnginfo=png_info)
    dataset, sample = open_source("moge:NYUv2"), load_sample("moge:NYUv2")
    np.testing.assert_allclose(sample.depth[0, :5], [np.nan, np.nan, 8, 4, 2], rtol=1e-4)
    assert sample.camera == Camera(64, 60, 31.5, 23.5)
    assert (dataset.protocol, dataset.missing) == ("moge-nyu", {"0002": "image.jpg is missing"})


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("nyu", {}, "a path is required: nyu:PATH"),
        ("tum:nowhere", {}, "nowhere does not exist"),
        ("eth3d:.", {}, "contains no frames in the eth3d layout"),
        ("kiti-odometry:.", {}, "did you mean kitti-odometry"),
        ("nyu:.", {"split": "tset"}, "did you mean test"),
        ("diode:notes.txt", {}, "not a directory or a complete, uncompressed tar"),
    ],
)
def test_invalid_source_raises_input_error(source, options, message):
    write_file("notes.txt", "no")
    with pytest.raises(InputError, match=message):
        open_source(source, **options)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("template", "frame_indices", "tolerance_metres"),
    [("kitti-odometry:{}/kitti_odometry", (10, 12), 0.005), ("tum:{}/tum", (0, 3), 0.02)],
)
def test_real_depth_reprojects_into_later_frame(
    real_data, template, frame_indices, tolerance_metres
):
    units = open_source(template.format(real_data / "native")).units
    source, target = (units[index].load(ALL_LAYERS) for index in frame_indices)
    points, _, _ = unproject_to_world(source.depth, source.camera, source.pose)
    depth = project_to_depth_map(
        points, target.camera.matrix @ np.linalg.inv(target.pose)[:3], target.size
    )
    assert np.nanmedian(np.abs(depth - target.depth)) < tolerance_metres


@pytest.mark.real_data
def test_real_kitti_360_frames_are_photometrically_consistent(real_data):
    units = open_source(f"kitti-360:{real_data}/native/kitti360").units
    source, target = (unit.load(ALL_LAYERS) for unit in units)
    relative_pose = np.linalg.inv(target.pose) @ source.pose
    points, rows, columns = unproject_to_world(source.depth, source.camera, relative_pose)
    x, y = np.rint((target.camera.matrix @ points.T)[:2] / points[:, 2]).astype(int)
    mask = (points[:, 2] > 0) & (x >= 0) & (x < 1408) & (y >= 0) & (y < 376)
    difference = source.image[rows, columns][mask].mean(1) - target.image[y[mask], x[mask]].mean(1)
    assert np.median(np.abs(difference)) / 255 < 0.06


@pytest.mark.real_data
def test_real_hypersim_floor_is_at_zero_height(real_data):
    (unit,) = open_source(f"hypersim:{real_data}/native/hypersim").units
    depth, pose = unit.layers["depth"].read(), unit.layers["pose"].read()
    points, _, _ = unproject_to_world(depth, unit.camera, pose)
    assert np.mean(np.abs(points[:, 2]) < 0.01) == pytest.approx(0.19, abs=0.02)


@pytest.mark.real_data
def test_real_middlebury_matches_scikit_image_copy(real_data):
    sample = load_sample(f"middlebury:{real_data}/native/middlebury", 1)
    reference = load_sample("sample").resize(sample.size)
    # The copies are rectified differently (focal lengths 999 and 995), and differ by 5 %.
    assert np.nanmedian(np.abs(sample.depth / reference.depth - 1)) < 0.06


@pytest.mark.real_data
def test_real_diode_has_plausible_depth(real_data):
    sample = load_sample(f"diode:{real_data}/native/diode")
    assert 0.6 < np.nanmedian(sample.depth[~sample.ignore]) < 20


@pytest.mark.real_data
def test_real_marigold_kitti_split_without_images_raises_input_error(real_data):
    with pytest.raises(InputError, match="contains no frames"):
        open_source(f"kitti-eigen:{real_data}/native/marigold_splits")
