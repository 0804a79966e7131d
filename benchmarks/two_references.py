"""Measures with a relative model and two known lengths, against ground-truth depth.

    python benchmarks/two_references.py DATA      # metric depth and a camera

In each trial the two references face the camera, are 0.2 to 1 m long, and differ in depth by a
factor of 1.3 or more. The length to be measured is any of 0.3 to 3 m. All lie away from the border.
"""

import argparse
import time
from collections import Counter

import numpy as np

from veridical.core.progress import Progress
from veridical.data.registry import open_dataset_with_settings
from veridical.workflows.inference.session import open_session
from veridical.workflows.measure.measurement import ImageMeasurer

TRIAL_COUNT, CANDIDATE_COUNT, BORDER_FRACTION = 40, 20_000, 0.08


def main() -> None:
    """Print the fraction of trials with a result, its error, and the time per trial."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--model", default="dpt-large")
    arguments = parser.parse_args()

    rng, errors, rejections, seconds = np.random.default_rng(0), [], Counter(), []
    with open_session(arguments.model, {}, "auto", "auto", Progress(enabled=False)) as session:
        for unit in open_dataset_with_settings(arguments.data, {})[0].units:
            sample = unit.load({"depth"})
            inference = session.infer_depth(sample, unit.image.file)
            measurer = ImageMeasurer(inference, sample.size, None)
            fractions = rng.uniform(BORDER_FRACTION, 1 - BORDER_FRACTION, (CANDIDATE_COUNT, 2, 2))
            ends = (fractions * sample.size[::-1]).astype(int)
            points = sample.camera.backproject_depth(sample.depth)[ends[..., 1], ends[..., 0]]
            lengths = np.linalg.norm(points[:, 0] - points[:, 1], axis=1)
            depths, slants = points[..., 2].mean(axis=1), np.ptp(points[..., 2], axis=1)
            candidates = np.flatnonzero((lengths > 0.2) & (lengths < 1) & (slants < 0.2 * lengths))
            for query in np.flatnonzero((lengths > 0.3) & (lengths < 3))[:TRIAL_COUNT]:
                pairs = np.sort(rng.choice(candidates, (200, 2)))
                log_ratios = np.abs(np.log(depths[pairs[:, 0]] / depths[pairs[:, 1]]))
                for pair in pairs[log_ratios > np.log(1.3)][:1]:
                    start = time.perf_counter()
                    references = [(*ends[i].tolist(), float(lengths[i])) for i in pair]
                    result = measurer.measure(ends[query].tolist(), references)
                    seconds.append(time.perf_counter() - start)
                    if result.metres is None:
                        rejections[result.note] += 1
                    else:
                        errors.append(abs(result.metres / lengths[query] - 1))
    median, p90 = np.quantile(errors, [0.5, 0.9])
    print(f"{len(errors)} of {len(seconds)} measured; error: median {median:.1%}, p90 {p90:.1%}")
    print(f"{1000 * np.median(seconds):.0f} ms each; rejected: {dict(rejections)}")


if __name__ == "__main__":
    main()
