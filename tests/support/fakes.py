"""Synthetic images and datasets, and fake models with known behaviour."""

import json

import cv2
import numpy as np
from PIL import Image

import veridical


def make_scene_image(seed, size=(480, 640)):
    """Draw boxes and discs on a gradient, (H, W, 3), with strong edges and no near-black pixel."""
    rng = np.random.default_rng(seed)
    height, width = size
    ramp = np.linspace(120, 170, height, dtype=np.uint8)
    image = np.broadcast_to(ramp[:, None, None], (height, width, 3)).copy()
    for index in range(14):
        x, y, side = (rng.uniform((0, 0, 0.05), (1, 1, 0.2)) * (width, height, height)).astype(int)
        color = (rng.choice([50, 225]) + rng.integers(-20, 20, 3)).tolist()
        if index % 2:
            cv2.circle(image, (x, y), side, color, -1)
        else:
            cv2.rectangle(image, (x, y), (x + 2 * side, y + side), color, -1)
    return image


def write_photos(directory, count):
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        Image.fromarray(make_scene_image(index)).save(
            directory / f"{index:02}.png", compress_level=1
        )
    return directory


def grey(image):
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)


def pin_range(values):
    """Set two pixels to 0 and 255, so that min-max normalisation is the same for every image."""
    values = values.astype(np.float32)
    values[0, :2] = 0, 255
    return values


@veridical.depth_model(output="disparity")
def local(image):
    """Return each pixel's brightness, so that a perturbation affects no other pixel."""
    return pin_range(image.mean(axis=2))


@veridical.depth_model(output="disparity")
def blurry(image):
    """Blur the image, which removes noise but spreads dark strokes beyond the mask."""
    return cv2.GaussianBlur(grey(image)[::4, ::4], (0, 0), 4)


@veridical.depth_model(output="disparity")
def jittery(image):
    """Map texture to disparity, so that noise changes the output more than strokes do."""
    gray = grey(image)
    texture = np.abs(gray - cv2.medianBlur(gray, 3))
    return pin_range(np.linspace(0, 100, len(gray))[:, None] + 5 * texture.clip(0, 30))


class Spy:
    """Wraps `predict` as a disparity model, labelled "spy", that records its input images."""

    def __init__(self, predict=blurry, **options):
        self.images = []

        def spy(image):
            self.images.append(image.copy())
            return predict(image)

        self.model = veridical.depth_model(spy, output="disparity", **options)

    @property
    def image_bytes(self):
        return sorted(image.tobytes() for image in self.images)


def get_finding(run, name, model=None, versus=None, **group):
    """Return the only finding of `run` that matches. `model=None` matches any model."""
    (match,) = (
        candidate
        for candidate in run.finding_list
        if (candidate.name, candidate.versus, candidate.group) == (name, versus, group)
        and model in (None, candidate.model)
    )
    return match


def get_value(run, name, model=None, versus=None, **group):
    """Return the value of the only finding of `run` that matches."""
    return get_finding(run, name, model, versus, **group).value


def run_probe(models, data, probe, *, limit=None, **options):
    """Audit with one probe. Keys of `options` without a dot are options of `probe`."""
    options = {key if "." in key else f"{probe}.{key}": value for key, value in options.items()}
    return veridical.audit(models, data, probes=probe, options=options, limit=limit, progress=False)


def save_tiny_checkpoint(directory, family="dpt", seed=0, **settings):
    """Save a random checkpoint of a real transformers class, with its real processor."""
    import torch
    import transformers as hf

    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    neck = {"neck_hidden_sizes": [8, 8, 16, 16], "fusion_hidden_size": 16}
    if family == "dpt":
        config = hf.DPTConfig(
            **sizes, **neck, intermediate_size=32, image_size=64, backbone_out_indices=[0, 1, 2, 3]
        )
        processor = {
            "size": {"height": 64, "width": 64},
            "image_processor_type": "DPTImageProcessor",
        }
    elif family == "dpt_hybrid":
        stages = {"embedding_size": 8, "hidden_sizes": [8, 8, 16], "depths": [1, 1, 1]}
        backbone = hf.BitConfig(
            **stages,
            num_groups=2,
            layer_type="bottleneck",
            global_padding="same",
            embedding_dynamic_padding=True,
            out_features=["stage1", "stage2", "stage3"],
        )
        config = hf.DPTConfig(
            **sizes,
            **neck,
            intermediate_size=32,
            image_size=64,
            is_hybrid=True,
            backbone_config=backbone,
            backbone_out_indices=[0, 1, 2, 3],
            backbone_featmap_shape=[1, 16, 4, 4],
            reassemble_factors=[1, 1, 1, 0.5],
        )
        processor = {"size": 64, "image_processor_type": "DPTImageProcessor"}
    elif family == "depth_anything":
        backbone = hf.Dinov2Config(
            **sizes, image_size=70, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
        )
        config = hf.DepthAnythingConfig(
            backbone_config=backbone, reassemble_hidden_size=32, **neck, **settings
        )
        processor = {
            "size": {"height": 70, "width": 70},
            "keep_aspect_ratio": True,
            "ensure_multiple_of": 14,
            "image_processor_type": "DPTImageProcessor",
        }
    elif family == "zoedepth":
        backbone = hf.BeitConfig(
            **sizes,
            image_size=64,
            out_indices=[1, 2, 3, 4],
            reshape_hidden_states=False,
            use_relative_position_bias=True,
        )
        config = hf.ZoeDepthConfig(
            backbone_config=backbone, **neck, bottleneck_features=16, **settings
        )
        processor = {
            "size": {"height": 64, "width": 96},
            "image_processor_type": "ZoeDepthImageProcessor",
        }
    elif family == "depth_pro":
        encoder = {"model_type": "dinov2", **sizes, "patch_size": 4, "image_size": 32}
        config = hf.DepthProConfig(
            **{f"{part}_model_config": dict(encoder) for part in ("image", "patch", "fov")},
            patch_size=32,
            fusion_hidden_size=16,
            use_fov_model=True,
            num_fov_head_layers=1,
            intermediate_hook_ids=[1, 0],
            intermediate_feature_dims=[16, 16],
            scaled_images_feature_dims=[16, 16, 16],
            merge_padding_value=1,
        )
        processor = {
            "size": {"height": 128, "width": 128},
            "image_processor_type": "DepthProImageProcessor",
        }
    else:
        config = hf.GLPNConfig(
            hidden_sizes=[8, 8, 8, 8], depths=[1] * 4, num_attention_heads=[1] * 4
        )
        processor = {"size_divisor": 32, "image_processor_type": "GLPNImageProcessor"}
    model = hf.AutoModelForDepthEstimation.from_config(config)
    for name, weight in model.named_parameters():
        # The default initialisation is so small that the output would be nearly constant.
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
        if "head" in name and weight.numel() == 1:
            weight.data.fill_(60 if "fov" in name else 2)
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


def make_depth_millimetres(seed, size=(96, 128)):
    """Return the depth of boxes before a slanted floor, 1 to 8 m, as uint16 millimetres, (H, W)."""
    rng = np.random.default_rng(seed)
    height, width = size
    depth = np.linspace(8, 2.5, height)[:, None] + np.linspace(0, -0.4, width)
    for _ in range(4):
        top, left = rng.integers((2, 2), (height - 30, width - 30))
        depth[top : top + 25, left : left + 25] = rng.uniform(1, 2)
    return np.round(depth * 1000).astype(np.uint16)


def encode_depth_image(millimetres):
    """Encode uint16 depth as an image, with the high byte in red and the low byte in green."""
    return np.dstack([millimetres >> 8, millimetres & 255, 0 * millimetres]).astype(np.uint8)


def read_metres(image):
    return (image[..., 0] * 256.0 + image[..., 1]) / 1000


def write_depth_set(root, count=10, size=(96, 128), unit='"mm"', extra_manifest=""):
    for layer in ("rgb", "depth"):
        (root / layer).mkdir(parents=True)
    for index in range(count):
        depth = make_depth_millimetres(index, size)
        Image.fromarray(encode_depth_image(depth)).save(
            root / f"rgb/{index:02}.png", compress_level=1
        )
        Image.fromarray(depth).save(root / f"depth/{index:02}.png", compress_level=1)
    manifest = f'images = "rgb/*.png"\ndepth = "depth/*.png"\ndepth_unit = {unit}\n{extra_manifest}'
    (root / "dataset.toml").write_text(manifest)
    return root


def make_decoding_model(transform, output, **options):
    """Return a model that decodes the ground truth from its input and applies `transform`."""

    def reads(image):
        return transform(read_metres(image))

    return veridical.depth_model(reads, output=output, **options)


exact = make_decoding_model(lambda z: z, "metres")
far = make_decoding_model(lambda z: 1.2 * z, "metres")
bent = make_decoding_model(lambda z: z.clip(0.1) ** -1.3, "disparity")


def make_blurred_image(seed):
    """Return a slightly blurred scene, so that only strokes drawn on it later are sharp."""
    return cv2.GaussianBlur(make_scene_image(seed), (0, 0), 1)


def write_walls(root, seeds):
    """Write a dataset of slanted walls. Red encodes the sensor's disparity; mirrors are blue."""
    for layer in ("rgb", "depth", "labels"):
        (root / layer).mkdir(parents=True)
    for seed in seeds:
        rng, (y, x) = np.random.default_rng(seed), np.mgrid[:48, :64]
        disparity = rng.uniform(0.55, 0.6) + 0.008 * (y - 24)
        top, left = rng.integers(8, [20, 30])
        labels = np.ones(y.shape, np.uint8)
        labels[top : top + 20, left : left + 24] = 2
        disparity[labels == 2] *= 0.6
        image = np.dstack([255 * disparity, 0 * x + rng.integers(256), 200 * (labels == 2)])
        maps = {
            "rgb": image.astype("u1"),
            "labels": labels,
            "depth": (1000 / disparity).astype("u2"),
        }
        for layer, values in maps.items():
            Image.fromarray(values).save(root / f"{layer}/{seed}.png")
    (root / "names.txt").write_text("unlabelled\nwall\nmirror\n")
    (root / "dataset.toml").write_text(
        'images = "rgb/*.png"\ndepth = "depth/*.png"\ndepth_unit = "mm"\n'
        'labels = "labels/*.png"\nlabel_names = "names.txt"\n'
    )
    return root
