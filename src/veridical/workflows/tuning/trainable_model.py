"""The student network. With its initial weights substituted, it also serves as the teacher."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from veridical.core.errors import InputError, describe_error
from veridical.core.hashing import hash_array, hash_json
from veridical.core.model_types import Backend, DepthOutput
from veridical.engine.cache import DiskCache
from veridical.geometry.resampling import get_size
from veridical.models.adapters.hf_depth import TUNED_PREPROCESSING_KEY, CheckpointModel
from veridical.models.adapters.hf_depth_runner import open_depth_checkpoint
from veridical.models.runtime.global_state import isolate_loading, suppress_logging
from veridical.models.runtime.quantization import get_dtype
from veridical.models.runtime.transforms import make_transform
from veridical.workflows.tuning.feature_cache import FeatureCache
from veridical.workflows.tuning.options import TuneOptions
from veridical.workflows.tuning.parameter_selection import make_trainable, merge_adapters
from veridical.workflows.tuning.sampler import TrainingExample

CACHE_VERSION = 1
"""Increment this when the same input no longer produces the same cached tensors."""

Features = dict[int, Tensor]
"""The outputs of frozen blocks, by block index."""


class TrainableModel:
    """A checkpoint prepared for training.

    It stays in evaluation mode (no dropout, fixed batch statistics), so that its initial
    predictions equal the teacher's.

    Attributes:
        weights: The trainable parameters by name. They are float32 at any precision.
    """

    def __init__(
        self,
        model: CheckpointModel,
        backend: Backend,
        options: TuneOptions,
        seed: int,
        cache: DiskCache | None,
    ) -> None:
        self._model, self._options, self._seed, self._cache = model, options, seed, cache
        self._device, self._dtype = torch.device(str(backend.device)), get_dtype(backend)
        info, self._preprocessing = model.get_info(), model.get_preprocessing()
        self._key = hash_json([CACHE_VERSION, dict(info.identity), info.revision, asdict(backend)])
        processor, self._network, frozen_blocks = self._load_checkpoint()
        model_type = self._network.config.model_type
        self._transform = make_transform(processor, model_type, self._preprocessing, options.size)
        self._network.to(self._device, memory_format=torch.channels_last)
        for layer in self._network.modules():
            # Autocast would otherwise convert the frozen weights in every forward pass.
            if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.requires_grad:
                layer.to(self._dtype)
        self.weights: dict[str, Tensor] = {
            name: weight
            for name, weight in self._network.named_parameters()
            if weight.requires_grad
        }
        self._teacher_weights = {name: w.detach().clone() for name, w in self.weights.items()}
        blank = self._transform.preprocess(np.zeros((480, 640, 3), np.uint8))[None]
        try:
            self._feature_cache = FeatureCache(
                frozen_blocks, lambda: self._run_network(blank, {}).predicted_depth
            )
            if options.size and not frozen_blocks:
                self._run_network(blank, {})
        except (RuntimeError, ValueError) as error:
            if not options.size:
                raise
            raise InputError(
                f"{model.name} does not support tune.size={options.size[1]}x{options.size[0]} "
                f"({describe_error(error)})"
            ) from error

    def get_parameter_groups(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the trainable parameters of the backbone, and those of the decoder."""
        backbone, weights = set(next(self._network.children()).parameters()), self.weights.values()
        return [w for w in weights if w in backbone], [w for w in weights if w not in backbone]

    def predict_examples(
        self, examples: Sequence[TrainingExample], *, with_teacher: bool
    ) -> Iterator[list[tuple[TrainingExample, Tensor, Tensor | None]]]:
        """Yield (example, prediction, teacher's prediction) tuples, one list per forward pass."""
        batches: dict[object, list[TrainingExample]] = defaultdict(list)
        inputs = {example: self._transform.preprocess(example.clean_image) for example in examples}
        for example in examples:
            # Cache entries are per image, and batching does not speed up a CPU.
            batches[example if self._cache else inputs[example].shape].append(example)
        for batch in batches.values():
            pixels, features = torch.stack([inputs[example] for example in batch]), Features()
            key = hash_json([self._key, hash_array(pixels.numpy()), get_size(batch[0].clean_image)])
            teacher_maps: Sequence[Tensor | None] = [None] * len(batch)
            if with_teacher:
                teacher_maps = self._predict_teacher(pixels, batch, key, features)
            if all(example.input_image is example.clean_image for example in batch):
                maps = self._predict_maps(pixels, batch, {}, key, features)
            else:
                perturbed = [self._transform.preprocess(example.input_image) for example in batch]
                maps = self._predict_maps(torch.stack(perturbed), batch, {}, None, {})
            yield [*zip(batch, maps, teacher_maps, strict=True)]

    def export_checkpoint(self, directory: Path) -> None:
        """Save a standard checkpoint, in which every frozen weight is bit-identical."""
        processor, network, _ = self._load_checkpoint()
        network.load_state_dict(self.weights, strict=False)
        merge_adapters(network)
        # Weights that the original checkpoint omits were loaded as NaN, and are omitted again.
        state = {name: w for name, w in network.state_dict().items() if not w.isnan().all()}
        setattr(network.config, TUNED_PREPROCESSING_KEY, self._preprocessing)
        with suppress_logging():
            network.save_pretrained(directory, state_dict=state)
            processor.save_pretrained(directory)

    def _load_checkpoint(self) -> tuple[Any, Any, Sequence[nn.Module]]:
        with isolate_loading():
            torch.default_generator.manual_seed(self._seed)  # For the adapters' initial values.
            processor, network = open_depth_checkpoint(
                self._model.directory, self._model.options, self._preprocessing
            )
            return processor, network, make_trainable(network.eval(), self._options)

    def _predict_teacher(
        self, pixels: Tensor, batch: Sequence[TrainingExample], key: str, features: Features
    ) -> list[Tensor]:
        if (cached := self._read_cache(key, "teacher")) is not None:
            return [cached]
        with torch.no_grad():
            maps = self._predict_maps(pixels, batch, self._teacher_weights, key, features)
        self._write_cache(key, "teacher", maps[0])
        return maps

    def _predict_maps(
        self,
        pixels: Tensor,
        batch: Sequence[TrainingExample],
        weight_overrides: Mapping[str, Tensor],
        key: str | None,
        features: Features,
    ) -> list[Tensor]:
        """Run a forward pass. `features` is completed in place, and cached under `key`, if any."""
        if key and not features:
            for index in self._feature_cache.used_indices:
                if (cached := self._read_cache(key, index)) is not None:
                    features[index] = cached
        with self._feature_cache.replay_or_record(features) as outputs:
            result = self._run_network(pixels, weight_overrides)
        if key:
            for index in outputs.keys() - features.keys():
                self._write_cache(key, index, outputs[index])
        features |= outputs
        depths, field_of_view = result.predicted_depth.float(), result.get("field_of_view")
        angles = [None] * len(batch) if field_of_view is None else field_of_view.split(1)
        return [
            self._transform.postprocess(depth, angle, get_size(example.clean_image))[0]
            for depth, angle, example in zip(depths.split(1), angles, batch, strict=True)
        ]

    def _run_network(self, pixels: Tensor, weight_overrides: Mapping[str, Tensor]) -> Any:
        pixels = pixels.to(self._device, memory_format=torch.channels_last)
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            return torch.func.functional_call(self._network, dict(weight_overrides), (pixels,))

    def _read_cache(self, key: str, part: int | str) -> Tensor | None:
        output = self._cache.get_output(f"{key}-{part}") if self._cache else None
        if not isinstance(output, DepthOutput):
            return None
        values = torch.from_numpy(output.values).to(self._device)
        return values.view(self._dtype) if values.dtype == torch.int16 else values

    def _write_cache(self, key: str, part: int | str, values: Tensor) -> None:
        if self._cache:
            # NumPy has no bf16, so half precision is stored as int16 bit patterns.
            bits = values if values.dtype == torch.float32 else values.view(torch.int16)
            self._cache.put_output(f"{key}-{part}", DepthOutput(bits.cpu().numpy()))
