import numpy as np
import pytest
from fakes import get_finding

import veridical

pytestmark = pytest.mark.usefixtures("skip_report")


def test_scores_name_their_alignment_and_unlike_ones_are_not_compared():
    def predict(image):
        return 2 + image.mean(axis=2) / 255 + np.linspace(1, 0, len(image))[:, None]

    outputs = "metres", "scaled-depth", "depth"
    models = {output: veridical.depth_model(predict, output=output) for output in outputs}
    run = veridical.audit(models, probes="illusions", options={"illusions.gallery": 1})
    scores = [get_finding(run, "fooled", output) for output in outputs]
    assert scores[0].alignment == scores[1].alignment != scores[2].alignment == "depth"
    differences = {
        frozenset({paired.model, paired.versus}): paired.value
        for paired in run.finding_list
        if paired.versus and (paired.name, paired.group) == ("fooled", {})
    }
    assert differences[frozenset(outputs[:2])] == 0
    assert differences[frozenset(outputs[1:])] is None
