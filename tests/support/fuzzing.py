"""Fuzzes the package's parsers under a memory limit: python tests/support/fuzzing.py [ROUNDS].

A parser may return, or raise `InputError` or `Skip`. Any other error is printed, and exits with 1.
"""

import json
import random
import re
import resource
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import psutil

from veridical import InputError, Skip
from veridical.data.counterparts import read_counterparts
from veridical.data.datasets.common import CalibrationFile
from veridical.data.io import annotations
from veridical.data.io.tables import read_toml
from veridical.data.pairs import read_pairs
from veridical.data.tracks.schema import read_tracks
from veridical.metrics.parsing.responses import parse_choice, parse_distance
from veridical.workflows.study.responses import read_sessions

MAX_EXTRA_BYTES, MAX_CPU_SECONDS = 2 * 10**9, 1
TOKENS = [
    *(b"", b"0", b"-1", b"1e999", b"nan", b"15000", b"999999999", b"null", b"[]", b"{}"),
    *(b"\0", b"\xff", b"\n", b"\r", b'"', b",", b";", b"/0", b"\\ud800", "٣²".encode()),
    *(token * 5000 for token in (b"9", b"1,", b"[", b'{"a":', b"<answer>", b"one ", b"A ")),
    *(token * 50_000 for token in (b" ", b"\n", b"a")),
]
TRIAL = {"pair": "p", "choice": "left", "exposure": "flash", "transform": "grey", "response_ms": 1}
SESSION = {"format": 1, "study": "s", "session": "a", "mode": "study", "planned": 1}
PAIR = {"image": "a.png", "a": [1, 2], "b": [3, 4], "closer": "a"}
VIEW = {"frame": "a.png", "boxes": [[0, 0, 2, 2], [3, 3, 5, 5]], "metres": 1.5}


def check_response(path):
    text = path.read_bytes().decode(errors="replace")
    distance = parse_distance(text)
    assert (distance.why is None) == (0 <= distance.metres < np.inf)
    assert parse_choice(text) in ("a", "b", None)


def check_calibration(path):
    assert np.isfinite(CalibrationFile(path).get_matrix("cam0", 3, 3)).all()


def check_camera(path):
    camera = annotations.read_camera(path)
    assert np.isfinite(camera.matrix).all()
    assert min(camera.fx, camera.fy) > 0


CASES = {
    "reply.txt": (
        check_response,
        'Point A is 1 1/2 feet, or two and a half to 3 m. {"distance": 2}',
    ),
    "answer.txt": (check_response, r"<think>5'3\" 1,200 mm</think><answer>\boxed{2.5} m</answer>"),
    "answers.json": (lambda path: read_sessions(path, {"p"}), SESSION | {"answers": [TRIAL]}),
    "depth.pfm": (
        lambda path: annotations.read_depth(path, 1),
        b"Pf\n2 2\n-1.0\n" + b"\0\0\x80?" * 4,
    ),
    "calib.txt": (check_calibration, "cam0=[995 0 311.2; 0 995 254.9; 0 0 1]\nP2: 7.1e+02 0\n"),
    "camera.txt": (check_camera, "500 0 320\n0 500 240\n0 0 1\n"),
    "names.txt": (annotations.read_label_names, "id,name\n0,unlabelled\n2,wall\n"),
    "pose.txt": (annotations.read_pose, "1 0 0 0.5\n0 1 0 0\n0 0 1 0\n0 0 0 1\n"),
    "pairs.csv": (read_pairs, "image,ax,ay,bx,by,closer\na.png,1,2,3.5,4,a\n"),
    "pairs.json": (
        read_pairs,
        {"a.png": [{"point1": [1, 2], "point2": [3, 4], "closer_point": "point1"}]},
    ),
    "pairs.jsonl": (read_pairs, f"{json.dumps(PAIR)}\n" * 2),
    "tracks.jsonl": (read_tracks, {"format": 1, "track": "t", "views": [VIEW]}),
    "twins.csv": (
        lambda path: read_counterparts(path, str),
        "frame,twin,illusion,view,role,meaning\na,b,mirror,front,illusion,choice\n",
    ),
    "dataset.toml": (read_toml, 'images = "*.png"\ncamera = { fx = 1, distortion = [0, 0] }\n'),
}


def mutate_content(content, rng):
    parts = re.split(rb"(\W)", content)
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(parts))
        token = rng.choice([rng.choice(TOKENS)] * 3 + [rng.choice(parts)])
        parts[index : index + rng.randint(0, 2)] = [token]
    mutated = b"".join(parts)
    return mutated[: rng.randrange(len(mutated) + 1)] if rng.random() < 0.1 else mutated


def abbreviate_content(content):
    return re.sub(rb"(?s)(.{1,8}?)\1{50,}", rb"\1...", content)[:200]


def raise_timeout(*_):
    raise TimeoutError(f"parsing took over {MAX_CPU_SECONDS} s, so its time is superlinear")


def main(round_count):
    max_bytes = psutil.Process().memory_info().vms + MAX_EXTRA_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    signal.signal(signal.SIGVTALRM, raise_timeout)
    warnings.simplefilter("ignore")
    rng, errors = random.Random(0), {}
    with tempfile.TemporaryDirectory() as directory:
        for name, (parse, example) in CASES.items():
            text = json.dumps(example) if isinstance(example, dict) else example
            valid_content = text if isinstance(text, bytes) else text.encode()
            path = Path(directory, name)
            path.write_bytes(valid_content)
            parse(path)
            for _ in range(round_count):
                if (name, TimeoutError) in errors:
                    break
                path.write_bytes(content := mutate_content(valid_content, rng))
                signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)
                try:
                    parse(path)
                except (InputError, Skip) as error:
                    if isinstance(error.__cause__, TimeoutError):
                        errors[name, TimeoutError] = abbreviate_content(content)
                except Exception as error:
                    errors[name, type(error)] = str(error)[:80], abbreviate_content(content)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    # An exit message is printed to standard error, and sets the exit code to 1.
    sys.exit("\n".join(map(str, errors.items())) or 0)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
