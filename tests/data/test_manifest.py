from pathlib import Path

import cv2
import numpy as np
import pytest
from fakes import make_scene_image, write_depth_set
from PIL import Image

from veridical import Camera, InputError, Skip
from veridical.data.io import annotations
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.data.selection import fingerprint_units, select_units

ALL_LAYERS = {"depth", "labels", "instances", "pose"}
DEPTH_MM = (np.arange(48 * 64).reshape(48, 64)).astype(np.uint16)
MANIFEST = """
images = "rgb/*.jpg"
depth = "depth/*.png"
depth_unit = "mm"
labels = "labels/*.png"
label_names = "names.txt"
ignore = "body.png"
scenes = "scenes.csv"
instances = "labels/*.png"
poses = "poses/*.txt"
camera = { fx = 50, fy = 51, cx = 31.5, cy = 23.5, distortion = [0.1, 0, 0, 0] }
"""


def write_dataset(root, manifest=MANIFEST):
    for directory in ("rgb", "depth", "labels", "poses"):
        (root / directory).mkdir(parents=True)
    for index, stem in enumerate(["001", "002", "003"]):
        suffix = "JPG" if index else "jpg"
        Image.fromarray(make_scene_image(index, (48, 64))).save(root / f"rgb/{stem}.{suffix}")
        Image.fromarray(DEPTH_MM).save(root / f"depth/{stem}.png")
        Image.fromarray(np.ones((48, 64), np.uint8)).save(root / f"labels/{stem}.png")
        np.savetxt(root / f"poses/{stem}.txt", np.eye(4) + index * np.eye(4, k=3))
    (root / "rgb/._001.jpg").touch()
    Image.fromarray(np.eye(48, 64, dtype=np.uint8)).save(root / "body.png")
    (root / "names.txt").write_text("unlabelled\r\nwall \r\n\r\n")
    (root / "scenes.csv").write_text("frame,scene\n001,hall\n002,hall\n003,yard\n")
    (root / "dataset.toml").write_text(manifest, encoding="utf-8-sig")
    return root


def open_default(root):
    return open_dataset(root, DataOptions())


def test_manifest_keys_populate_dataset_and_sample(tmp_path):
    dataset = open_default(write_dataset(tmp_path / "set"))
    sample = dataset.units[2].load(ALL_LAYERS)
    assert [(unit.name, unit.scene) for unit in dataset.units] == [
        ("001", "hall"), ("002", "hall"), ("003", "yard"),
    ]  # fmt: skip
    assert (dataset.metric, dataset.label_names) == (True, ("unlabelled", "wall"))
    assert np.isnan(sample.depth[0, 0])
    assert sample.depth[47, 63] == pytest.approx(3.071)
    assert sample.camera == Camera(50, 51, 31.5, 23.5, (0.1, 0, 0, 0))
    assert (sample.ignore.sum(), sample.labels.min(), sample.pose[0, 3]) == (48, 1, 2)


def test_resizing_a_sample_resizes_maps_and_camera(tmp_path):
    sample = (
        open_default(write_dataset(tmp_path / "set"))
        .units[0]
        .load(ALL_LAYERS)
        .resize_to_area(640 * 480)
    )
    assert sample.depth.shape == sample.ignore.shape == (480, 640)
    assert (sample.camera.fx, sample.camera.cx, sample.resize_factor) == (500, 319.5, 10)


def test_load_reads_only_requested_layers(tmp_path):
    root = write_dataset(tmp_path / "set")
    (root / "depth/001.png").write_text("broken")
    assert open_default(root).units[0].load().depth is None
    with pytest.raises(Skip, match=r"001\.png: corrupt"):
        open_default(root).units[0].load({"depth"})


def test_subdirectories_are_selectable_scenes(tmp_path):
    for name in ("attic", "cellar"):
        write_dataset(tmp_path / "set" / name, 'images = "rgb/*"')
    options = DataOptions.parse({"sequences": "cellar"}, prefix="data.")
    selection = fingerprint_units(select_units(open_default(tmp_path / "set"), options, None), ())
    assert [(selected.unit.name, selected.cluster) for selected in selection][::2] == [
        ("cellar/001", "cellar"), ("cellar/003", "cellar"),
    ]  # fmt: skip


def test_poses_without_scene_table_form_one_scene(tmp_path):
    dataset = open_default(write_dataset(tmp_path / "set", 'images = "rgb/*"\nposes = "poses/*"'))
    assert {unit.scene for unit in dataset.units} == {"scene"}


def test_camera_file_is_read_and_transposed_matrix_is_rejected(tmp_path):
    root = write_dataset(tmp_path / "set", 'images = "rgb/*"\ncamera = "K.txt"')
    (root / "K.txt").write_text("50, 0, 30\n0, 51, 20\n0, 0, 1\n")
    assert open_default(root).units[1].load().camera == Camera(50, 51, 30, 20)
    (root / "K.txt").write_text("50 0 0\n0 51 0\n30 20 1\n")
    with pytest.raises(InputError, match="transposed"):
        open_default(root)


@pytest.mark.parametrize(
    "text",
    [
        "Frame;Scene\r\n001;hall\r\n002;Ｈall.\r\n;\r\n003;yard\r\n",
        "My rooms\n\nscene\tframe\nhall\t1\nhall\t2\nyard\t3\n",
        '\ufeff"frame", "scene"\n001.jpg, hall\n002.JPG, hall\n003.JPG, yard\n004.jpg, roof',
    ],
)
def test_scene_table_accepts_spreadsheet_exports(tmp_path, text):
    root = write_dataset(tmp_path / "set")
    (root / "scenes.csv").write_text(text, encoding="utf-8", newline="")
    assert [unit.scene for unit in open_default(root).units] == ["hall", "hall", "yard"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("images =", "imgaes =", "imgaes is not an option; did you mean images"),
        ('depth_unit = "mm"', "", "depth needs a depth_unit"),
        ('"mm"', '"feet"', "depth_unit = 'feet'"),
        ("depth/*.png", "depth/*1.png", "002.JPG has no file of the same stem"),
        ("rgb/*.jpg", "missing/*.jpg", "matches no file"),
        ("fx = 50,", "", "camera.fx is required"),
        ('"names.txt"', "names.txt", "not valid TOML"),
        ("scenes.csv", "names.txt", "needs a header row"),
    ],
)
def test_invalid_manifest_raises_descriptive_error(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        open_default(write_dataset(tmp_path / "set", MANIFEST.replace(old, new)))


@pytest.mark.parametrize(
    ("depth", "message"),
    [
        (DEPTH_MM[:24, :32], r"is 32x24, but .* is 64x48"),
        (DEPTH_MM.astype(np.uint8), "8 bits"),
        (make_scene_image(0, (48, 64)), "colour preview"),
    ],
)
def test_depth_with_wrong_size_dtype_or_channels_is_rejected(tmp_path, depth, message):
    root = write_dataset(tmp_path / "set")
    Image.fromarray(depth).save(root / "depth/001.png")
    with pytest.raises(InputError, match=message):
        open_default(root).units[0].load({"depth"})


@pytest.mark.parametrize("suffix", ["npy", "tif", "pfm", "exr", "hdf5"])
def test_depth_formats_decode_with_invalid_values_as_nan(suffix):
    depth, path = np.array([[1.5, 0, 2], [np.inf, 70.25, -1]], np.float32), Path(f"d.{suffix}")
    if suffix == "npy":
        np.save(path, depth[..., None])
    elif suffix == "pfm":  # PFM stores rows bottom to top.
        path.write_bytes(b"Pf\n3 2\n-0.003922\n" + depth[::-1].astype("<f4").tobytes())
    elif suffix == "exr":
        pytest.importorskip("OpenEXR").File({}, {"Z": depth, "A": depth * 2}).write(str(path))
    elif suffix == "hdf5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file["dataset"] = depth
    else:
        cv2.imwrite(path, depth)
    expected = [[1.5, np.nan, 2], [np.nan, 70.25, np.nan]]
    np.testing.assert_array_equal(annotations.read_depth(path, 1.0), expected)


def test_pickled_npy_is_rejected():
    np.save("d.npy", np.array([{"depth": 1}], object))
    with pytest.raises(InputError, match="cannot be read"):
        annotations.read_depth(Path("d.npy"), 1.0)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "unit_count", "scene_count"), [("nyu", 218, 180), ("shelf", 15, 1), ("glass", 4, 1)]
)
def test_real_manifests_have_expected_counts(real_data, name, unit_count, scene_count):
    dataset = open_default(real_data / name)
    assert len(dataset.units) == unit_count
    assert len({unit.scene for unit in dataset.units}) == scene_count
    assert np.nanmedian(dataset.units[0].load(ALL_LAYERS).depth) > 0


@pytest.mark.parametrize(
    "text",
    [
        "518.9;0;25.6\r\n0;519.5;23.7\r\n0;0;1\r\n",
        "sep=;\n518,9;0;25,6\n0;519,5;23,7\n;;\n0;0;1\n",
        "Camera 2\n\n518,9\t0\t25,6\n0\t519,5\t23,7\n0\t0\t1",
        '"518.9","0","25.6"\n"0","519.5","23.7"\n"0","0","1"\n',
        "[[518.9   0.   25.6]\n [  0.  519.5  23.7]\n [  0.    0.    1. ]]",
        "[518.9, 0, 25.6; 0, 519.5, 23.7; 0,0,1]",
    ],
)
def test_read_camera_accepts_printed_arrays_and_spreadsheet_exports(text):
    (file := Path("camera.txt")).write_text(text)
    assert annotations.read_camera(file) == Camera(518.9, 519.5, 25.6, 23.7)


@pytest.mark.parametrize(
    "text",
    [
        "none\r\nwall \r\nbath mirror\r\n\r\n",
        '"none",,\n"wall",,\n"bath mirror",,\n',
        "0 none\n1 wall\n2 bath mirror\n",
        'id;name\n2;"bath mirror"\n\n0;none\n1;wall\n',
    ],
)
def test_read_label_names_accepts_plain_and_numbered_lists(text):
    (file := Path("names.txt")).write_text(text)
    assert annotations.read_label_names(file) == ("none", "wall", "bath mirror")


def test_scene_label_names_may_extend_but_not_conflict():
    for name, classes in {"a": "none\nwall\n", "b": "none\nwall\ntap\n"}.items():
        root = write_depth_set(Path("set", name), 1, extra_manifest='label_names = "names.txt"')
        (root / "names.txt").write_text(classes)
    assert open_dataset("set", DataOptions()).label_names == ("none", "wall", "tap")
    Path("set/a/names.txt").write_text("none\ntap\n")
    with pytest.raises(InputError, match="different label_names"):
        open_dataset("set", DataOptions())
