"""Replaces forward passes in which transformers departs from the authors' single-image results.

No weight is renamed, so a patched network is saved as an ordinary checkpoint.
"""

from collections.abc import Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from transformers.modeling_outputs import DepthEstimatorOutput

from veridical.core.model_types import Preprocessing


def patch_network(network: Any, preprocessing: Preprocessing) -> None:
    """Make ZoeDepth route each image separately, and DPT accept its authors' non-square inputs."""
    config = network.config
    # Bound methods, because `copy.deepcopy` rebinds those to the copy that a second GPU gets.
    if config.model_type == "zoedepth" and len(config.bin_configurations) > 1:
        network.metric_head.forward = MethodType(_route_per_image, network.metric_head)
    if config.model_type == "dpt" and preprocessing == "authors":
        network.forward = MethodType(_run_dpt_on_any_grid, network)
        if config.is_hybrid:
            network.dpt.embeddings.register_forward_pre_hook(_allow_any_size, with_kwargs=True)


def _route_per_image(
    head: Any,
    outconv_activation: Tensor,
    bottleneck: Tensor,
    feature_blocks: Sequence[Tensor],
    relative_depth: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return metres, (N, 1, h, w), and the domain logits, (N, 2).

    transformers selects one domain for the batch, from the sum of its logits. Here both domains
    run, which needs no branch on the host, and each image's logits select its output.
    """
    upsample = partial(
        interpolate, size=outconv_activation.shape[-2:], mode="bilinear", align_corners=True
    )
    features = head.conv2(bottleneck)
    logits = head.mlp_classifier(head.patch_transformer(features)[:, 0])
    embeddings = [head.seed_projector(features)]
    embeddings += [layer(x) for layer, x in zip(head.projectors, feature_blocks, strict=False)]
    last_embedding = upsample(embeddings[-1])

    def predict_domain(domain: dict[str, Any]) -> Tensor:
        name = domain["name"]
        bins = head.seed_bin_regressors[name](features)[1]
        if head.bin_centers_type == "normed":
            bins = (bins - domain["min_depth"]) / (domain["max_depth"] - domain["min_depth"])
        stages = zip(head.attractors[name], embeddings, embeddings[1:], strict=False)
        for attractor, previous_embedding, embedding in stages:
            bins, centers = attractor(embedding, bins, previous_embedding, interpolate=True)
        probabilities = head.conditional_log_binomial[name](outconv_activation, last_embedding)
        return torch.sum(probabilities * upsample(centers), dim=1, keepdim=True)

    first_depth, second_depth = map(predict_domain, head.bin_configurations[:2])
    selects_second = (logits[:, 1] > logits[:, 0]).view(-1, 1, 1, 1)
    return torch.where(selects_second, second_depth, first_depth), logits


def _run_dpt_on_any_grid(network: Any, pixel_values: Tensor) -> DepthEstimatorOutput:
    """Pass the token grid's shape to the neck, which otherwise assumes that it is square."""
    config = network.config
    outputs = network.dpt(pixel_values, output_hidden_states=True)
    # The hybrid's first two feature maps come from its ResNet.
    features = list(outputs.intermediate_activations) if config.is_hybrid else []
    layer_indices = sorted(config.backbone_out_indices[len(features) :])
    features += [outputs.hidden_states[index + 1] for index in layer_indices]
    rows, columns = (side // config.patch_size for side in pixel_values.shape[-2:])
    return DepthEstimatorOutput(predicted_depth=network.head(network.neck(features, rows, columns)))


def _allow_any_size(
    _: torch.nn.Module, arguments: Any, keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    return arguments, keywords | {"interpolate_pos_encoding": True}
