"""The training losses. Each map is (H, W), in the model's output space."""

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from veridical.core.model_types import OutputKind
from veridical.workflows.tuning.options import TuneOptions
from veridical.workflows.tuning.sampler import TrainingExample

DISTILLATION_HUBER_BETA = 0.03
"""With plain L1, the smallest deviation from the teacher would have the full gradient."""


def compute_relative_l1(
    prediction: Tensor, target: Tensor, weights: Tensor, *, align: bool, huber_beta: float = 0
) -> Tensor:
    """Return the weighted mean absolute error, as a fraction of the mean target.

    `target` must be finite where `weights` is positive. `align` first fits the prediction's scale
    and shift by least squares. A relative error below `huber_beta` is squared, as in Huber's loss.
    """
    valid_mask = weights > 0
    prediction, target, weights = prediction[valid_mask], target[valid_mask], weights[valid_mask]
    if not len(prediction):
        return prediction.sum()
    if align:
        centered = prediction - prediction.mean()
        covariance = (centered * (target - target.mean())).sum()
        prediction = covariance / centered.square().sum().clamp(min=1e-12) * centered
        prediction = prediction + target.mean()
    errors = (prediction - target) / target.abs().mean().clamp(min=1e-12)
    losses = smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=huber_beta)
    return (weights * losses).sum() / weights.sum()


def compute_loss(
    example: TrainingExample,
    prediction: Tensor,
    teacher_prediction: Tensor | None,
    output: OutputKind,
    options: TuneOptions,
) -> Tensor:
    """Return the sum of the ground-truth loss and the distillation loss, where each applies."""
    mirror_mask = torch.as_tensor(example.mirror_mask, device=prediction.device)
    terms = []
    if example.depth is not None:
        depth = torch.as_tensor(example.depth, device=prediction.device)
        weights = depth.isfinite() * torch.where(mirror_mask, options.mirror_weight, 1.0)
        target = 1 / depth if output == "disparity" else depth
        terms.append(compute_relative_l1(prediction, target, weights, align=True))
    if teacher_prediction is not None:
        # Only this term preserves a metric model's scale, since the other is scale-invariant.
        error = compute_relative_l1(
            prediction,
            teacher_prediction,
            (~mirror_mask).float(),
            align=output in ("disparity", "depth"),
            huber_beta=DISTILLATION_HUBER_BETA,
        )
        terms.append(options.distillation * error)
    return torch.stack(terms).sum()
