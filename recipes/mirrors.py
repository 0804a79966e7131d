"""The mirror experiment of docs/tuning.md, from the rendering to the table.

    python recipes/mirrors.py NYU NYU_MIRRORS OUT --test-on validation
    python recipes/mirrors.py NYU NYU_MIRRORS OUT --test-on real

NYU and NYU_MIRRORS are `dataset.toml` directories of NYU Depth V2 frames, with labels and scenes.
The second holds the test frames. Every step can be resumed. The primary variant, as
selected on the validation scenes, is `distilled`.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import PIL.Image

import veridical
from veridical.cli.output import print_tuning_result
from veridical.data.manifest import read_manifest
from veridical.probes.accuracy.scoring import NYU_CROP, NYU_SIZE

SCENES = {"train": (256, 1, "384x288"), "validation": (32, 2, "512x384")}
LOW_COST = {"size": 256, "blocks": 6, "oversample": 2, "views": 2, "crop": 0.7, "jitter": 1}
PAPER = LOW_COST | {"epochs": 0.5, "distillation": 0}
WIDE_LORA = {"blocks": 12, "adapted": "linear", "rank": 16, "decoder": "frozen"}
DISTILLED = LOW_COST | WIDE_LORA | {"learning_rate": 2e-3, "mirror_weight": 10, "batch_size": 2}
VARIANTS = {
    "sensor": PAPER | {"method": "full", "mirrors": "sensor"},
    "plane-lora": PAPER,
    "distilled-short": DISTILLED | {"epochs": 0.5},
    "distilled": DISTILLED | {"epochs": 1.5, "views": 4, "learning_rate": 8e-4},
}


def copy_frames_without_mirrors(nyu: Path, held_out: Path, out: Path) -> Path:
    """Copy the frames that contain no mirror and share no scene with a test frame."""
    if (manifest := out / "dataset.toml").exists():
        return out
    dataset = read_manifest(nyu / "dataset.toml")
    test_scenes = {unit.scene for unit in read_manifest(held_out / "dataset.toml").units}
    mirror_label, lines = dataset.label_names.index("mirror"), ["frame,scene"]
    for unit in dataset.units:
        if unit.scene not in test_scenes and not np.any(
            unit.load(["labels"]).labels == mirror_label
        ):
            lines.append(f"{unit.name},{unit.scene}")
            for source in unit.get_sources(["depth", "labels"]).values():
                destination = out / Path(str(source.file)).relative_to(nyu)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(str(source.file), destination)
    (out / "scenes.csv").write_text("\n".join(lines) + "\n")
    shutil.copyfile(nyu / "label_names.txt", out / "label_names.txt")
    border_mask = np.full(NYU_SIZE, 255, np.uint8)
    border_mask[NYU_CROP] = 0
    PIL.Image.fromarray(border_mask).save(out / "ignore.png")
    manifest.write_text('ignore = "ignore.png"\n' + (nyu / "dataset.toml").read_text())
    return out


def main() -> None:
    """Render, tune each variant, and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("nyu", "nyu_mirrors", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--test-on", choices=["validation", "real"], required=True)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    arguments = parser.parse_args()

    for name, (scenes, seed, size) in SCENES.items():
        veridical.render(arguments.out / name, "mirror", scenes=scenes, seed=seed, size=size)
    data = [
        arguments.out / "train",
        copy_frames_without_mirrors(arguments.nyu, arguments.nyu_mirrors, arguments.out / "nyu"),
    ]
    is_real = arguments.test_on == "real"
    for name in arguments.variants:
        print(f"\n{name}", flush=True)
        options = {f"tune.{option}": value for option, value in VARIANTS[name].items()}
        result = veridical.tune(
            "dpt-large",
            data,
            test_data=arguments.nyu_mirrors if is_real else arguments.out / "validation",
            out=arguments.out / name,
            options=options | ({"surfaces.protocol": "nyu"} if is_real else {}),
            precision="bf16",
        )
        print_tuning_result(result)


if __name__ == "__main__":
    main()
