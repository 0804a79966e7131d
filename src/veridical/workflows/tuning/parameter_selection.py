"""Selects the trainable parameters of a depth network, whose first child is its backbone."""

from collections.abc import Sequence

from torch import nn

from veridical.core.errors import InputError
from veridical.core.plugins import import_extra
from veridical.workflows.tuning.options import TuneOptions

QUERY_VALUE_NAMES = {"query", "value", "q_proj", "v_proj"}


def make_trainable(network: nn.Module, options: TuneOptions) -> Sequence[nn.Module]:
    """Unfreeze only what `options` select, adding any adapters. Return the frozen blocks."""
    (_, backbone), *decoder = network.named_children()
    blocks = _list_transformer_blocks(backbone)
    if (options.blocks or 0) > len(blocks):
        raise InputError(f"tune.blocks = {options.blocks}: the backbone has {len(blocks)} blocks")
    frozen_count = 0 if options.blocks is None else len(blocks) - options.blocks

    network.requires_grad_(False)
    if options.method == "full":
        for module in [backbone] if options.blocks is None else blocks[frozen_count:]:
            module.requires_grad_(True)
    elif options.blocks != 0:
        _add_adapters(network, blocks[frozen_count:], options)
    extent = options.decoder or ("head" if options.method == "lora" else "whole")
    for name, module in decoder:
        module.requires_grad_(extent == "whole" or (extent == "head" and "head" in name))
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise InputError("tune.blocks and tune.decoder leave nothing to train")
    return blocks[:frozen_count]


def merge_adapters(network: nn.Module) -> None:
    """Merge each LoRA adapter into its base layer, which restores the original architecture."""
    for name, layer in [*network.named_modules()]:
        if hasattr(layer, "lora_A"):
            layer.merge()
            network.set_submodule(name, layer.get_submodule("base_layer"))


def _list_transformer_blocks(backbone: nn.Module) -> list[nn.Module]:
    """List the innermost members of `ModuleList`s that contain at least two layer norms."""
    members = [
        member
        for module in backbone.modules()
        if isinstance(module, nn.ModuleList)
        for member in module
        if sum(isinstance(layer, nn.LayerNorm) for layer in member.modules()) >= 2
    ]
    return [member for member in members if len(set(members) & set(member.modules())) == 1]


def _add_adapters(network: nn.Module, blocks: Sequence[nn.Module], options: TuneOptions) -> None:
    peft = import_extra("peft", extra="lora")
    block_layers = {layer for block in blocks for layer in block.modules()}
    names = [
        name
        for name, layer in network.named_modules()
        if layer in block_layers and isinstance(layer, nn.Linear)
        if options.adapted == "linear" or name.rpartition(".")[2] in QUERY_VALUE_NAMES
    ]
    if not names:
        raise InputError(
            f"the backbone has no layers for tune.adapted={options.adapted}: set tune.method=full"
        )
    config = peft.LoraConfig(r=options.rank, lora_alpha=2 * options.rank, target_modules=names)
    peft.inject_adapter_in_model(config, network)
