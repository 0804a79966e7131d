"""Counterpart scenes that look identical from one viewpoint, seen from there and off axis."""

from dataclasses import dataclass

import numpy as np

from veridical.core.arrays import Map
from veridical.data.counterparts import CounterpartRecord, IllusionMeaning
from veridical.data.synthetic.rendered_view import RenderedView, SyntheticFrame


@dataclass(frozen=True, eq=False)
class CounterpartPair:
    """A real object and its imitation, rendered with the same camera."""

    control: RenderedView
    illusion: RenderedView

    def make_frames(
        self,
        kind: str,
        view_name: str,
        meaning: IllusionMeaning,
        control_depicted: Map,
        illusion_depicted: Map,
    ) -> list[SyntheticFrame]:
        """Return the two frames, given each one's depicted depth."""
        control_name, illusion_name = f"{view_name}-control", f"{view_name}-illusion"
        control = CounterpartRecord(illusion_name, kind, view_name, "control", meaning)
        illusion = CounterpartRecord(control_name, kind, view_name, "illusion", meaning)
        return [
            SyntheticFrame(control_name, self.control, control_depicted, control),
            SyntheticFrame(illusion_name, self.illusion, illusion_depicted, illusion),
        ]


def make_counterpart_frames(
    kind: str, aligned: CounterpartPair, off_axis: CounterpartPair
) -> list[SyntheticFrame]:
    """Return the four frames of the illusion `kind`.

    Off axis, no real scene looks like the imitation. There, each point's depicted depth is its
    ground-truth depth times the depicted-to-true depth ratio from the aligned viewpoint.
    """
    depth_ratio = aligned.control.depth / aligned.illusion.depth
    unchanged = np.isclose(off_axis.control.depth, off_axis.illusion.depth, rtol=1e-4)

    def transfer_depth(view: RenderedView, source: RenderedView, ratios: Map) -> Map:
        matches = view.find_correspondences(source)
        fallback = np.where(unchanged, 1, np.nan)
        warped_ratios = np.where(
            matches.is_visible, matches.warp_backward(ratios, nearest=True), fallback
        )
        return np.asarray(view.depth * warped_ratios, np.float32)

    control_depicted = transfer_depth(off_axis.control, aligned.control, 1 / depth_ratio)
    illusion_depicted = transfer_depth(off_axis.illusion, aligned.illusion, depth_ratio)
    return [
        *aligned.make_frames(
            kind, "aligned", "prior", aligned.illusion.depth, aligned.control.depth
        ),
        *off_axis.make_frames(kind, "off-axis", "error", control_depicted, illusion_depicted),
    ]
