"""The adapter for models that run in their authors' libraries, through `standalone` loaders."""

from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from veridical.core.errors import InputError, describe_error
from veridical.core.hashing import hash_file
from veridical.core.model_options import ModelOptions, ResearchOptions, ResearchVlmOptions
from veridical.core.model_types import Backend, MarkerStyle, ModelInfo, OutputKind, Precision
from veridical.core.plugins import get_install_command, get_package_version
from veridical.models import hub
from veridical.models.adapters.function import FunctionRunner
from veridical.models.adapters.weights_files import hash_model_directory
from veridical.models.base import Model
from veridical.models.source import ModelSource
from veridical.models.standalone.worker import DEPTH_PARAMETERS, VLM_PARAMETERS


@dataclass(frozen=True)
class Family:
    """The requirements of one family of models.

    Attributes:
        package: The distribution that contains its code.
        option_names: The fields of `ResearchOptions` that it accepts.
        install_hint: How to install `package`, unless `extra` does.
        extra: The extra of Veridical that installs `package`.
        file_patterns: The files to download from its hub repository.
        inputs: The optional request fields that it reads.
        runs_remote_code: Loading it runs downloaded code, or unpickles a file.
        marks: How a vision-language model is shown a location.
    """

    package: str
    option_names: tuple[str, ...]
    install_hint: str = ""
    extra: str | None = None
    file_patterns: tuple[str, ...] = ()
    inputs: frozenset[str] = frozenset()
    runs_remote_code: bool = False
    marks: MarkerStyle = "drawn"


def _make_vlm_family(package: str, install_hint: str, marks: MarkerStyle = "drawn") -> Family:
    patterns = ("*.json", "*.py", "*.txt", "*.model", "*.safetensors")
    return Family(
        package,
        ("weights", "max_tokens", "pooling"),
        f"{install_hint}, and set model.python",
        file_patterns=(*patterns, *(f"*/{pattern}" for pattern in patterns)),
        runs_remote_code=True,
        marks=marks,
    )


FAMILIES = {
    "midas": Family(
        "torchvision", ("code",), "pip install torchvision timm", runs_remote_code=True
    ),
    "marigold": Family(
        "diffusers",
        ("weights", "steps", "ensemble", "resolution"),
        extra="marigold",
        file_patterns=("model_index.json", "*/*.json", "*/*.txt", "*/*model.safetensors"),
        inputs=frozenset({"seed"}),
    ),
    "moge": Family(
        "moge",
        ("weights", "tokens"),
        "pip install git+https://github.com/microsoft/MoGe",
        file_patterns=("model.pt",),
        inputs=frozenset({"camera"}),
    ),
    "depth-anything-3": Family(
        "depth-anything-3",
        ("weights", "resolution"),
        "install github.com/ByteDance-Seed/Depth-Anything-3 in a separate environment",
        file_patterns=("config.json", "model.safetensors"),
    ),
    "depthfm": Family(
        "torchdiffeq",
        ("weights", "code", "steps", "ensemble"),
        "clone github.com/CompVis/depth-fm, install its requirements, and set model.code",
        inputs=frozenset({"seed"}),
        runs_remote_code=True,
    ),
    "minicpm-v": _make_vlm_family("torchvision", "install what its model card lists"),
    "vila": _make_vlm_family("vila", "install github.com/NVlabs/VILA"),
    "spatial-rgpt": _make_vlm_family(
        "vila", "install github.com/AnjieCheng/SpatialRGPT", "regions"
    ),
}


@dataclass(frozen=True, kw_only=True)
class ResearchModel(Model):
    """One model of a family.

    Attributes:
        family: Its key in `FAMILIES`.
        output: Its output kind.
        is_canonical: It predicts for a canonical camera, so metres need the true focal length.
        licence: The fallback for a model without a model card.
    """

    family: str
    output: OutputKind
    is_canonical: bool = False
    licence: str | None = None
    options: ResearchOptions = field(default_factory=ResearchOptions)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        if (alias := source.alias) and alias.family:
            return cls(
                name=source.name,
                source=source.text,
                family=alias.family,
                output=alias.output,
                is_canonical=alias.focal == "required",
                licence=alias.licence,
                options=ResearchVlmOptions() if alias.output == "text" else ResearchOptions(),
            )
        if source.path and (source.path / "model_index.json").exists():
            return cls(
                name=source.name,
                source=source.text,
                family="marigold",
                output="depth",
                options=ResearchOptions(weights=source.text),
            )
        return None

    @cached_property
    def _weights_path(self) -> Path | None:
        if self.options.weights:
            if not (path := Path(self.options.weights).expanduser()).exists():
                raise InputError(f"{path} does not exist")
            return path
        if patterns := FAMILIES[self.family].file_patterns:
            directory = hub.download_metadata(self.source, self.options.revision)
            hub.download_weights(self.source, directory, patterns)
            return directory
        return None

    @property
    def output_is_inferred(self) -> bool:
        return self.options.weights is not None

    @property
    def requires_verification(self) -> bool:
        return bool(self.options.code) or self.family == "midas"  # torch.hub pins no revision.

    def get_info(self) -> ModelInfo:
        self._check_requirements()
        family, options = FAMILIES[self.family], self.options
        weights, revision, output = self._weights_path, options.revision, self.output
        if weights and not options.weights:
            revision = weights.name
        elif weights and not options.code:  # A clone may load files that no hash covers.
            revision = _hash_path(weights) if family.file_patterns else None
        if weights and self.family == "marigold":
            output = _check_marigold(weights, options.steps)
        identity = {
            "adapter": 1,
            "checkpoint": _hash_path(weights) if weights and weights.is_file() else None,
            **({"code": _hash_path(Path(options.code).expanduser())} if options.code else {}),
            **{name: get_package_version(name) for name in (family.package, "torch")},
        }
        return ModelInfo(
            options.output or output,
            identity,
            revision,
            options.licence or (hub.read_licence(weights) if weights else None) or self.licence,
            family.inputs,
            scales_with_focal=self.is_canonical,
            requires_camera=self.is_canonical,
            marks=family.marks,
        )

    def list_backends(self, device: str, precision: Precision) -> list[Backend]:
        from veridical.models.runtime.devices import list_torch_backends, select_native_backend

        if self.output == "text":
            return [select_native_backend(device, precision)]
        backends = list_torch_backends(device, precision, allow_openvino=False)
        # Depth Anything 3 selects its own precision, and MoGe has half precision only on CUDA.
        is_moge_on_cpu = self.family == "moge" and backends[0].device == "cpu"
        return backends[-1:] if self.family == "depth-anything-3" or is_moge_on_cpu else backends

    def get_worker_loader(self, backend: Backend) -> dict[str, Any]:
        names, is_vlm = {*FAMILIES[self.family].option_names}, self.output == "text"
        return {
            "loader": "standalone",
            "module_name": "vlm_loaders" if is_vlm else "depth_loaders",
            "parameter_names": VLM_PARAMETERS if is_vlm else DEPTH_PARAMETERS,
            "settings": {
                "family": self.family,
                "device": backend.device,
                "precision": backend.precision,
                **self.options.model_dump(include=names, exclude_none=True),
                **({"weights": str(self._weights_path)} if self._weights_path else {}),
                **({"is_canonical": True} if self.is_canonical else {}),
            },
        }

    def load(self, backend: Backend) -> FunctionRunner:
        loader = self.get_worker_loader(backend)
        module = import_module(f"veridical.models.standalone.{loader['module_name']}")
        try:
            with hub.disable_telemetry():  # The authors' code may download further files.
                function = module.load(**loader["settings"])
        except Exception as error:  # Third-party loaders raise arbitrary types.
            raise InputError(f"{self.name} cannot be loaded ({describe_error(error)})") from error
        runner = FunctionRunner(function, loader["parameter_names"])
        runner.preprocessing = {"processor": "its authors' own"}
        return runner

    def _check_requirements(self) -> None:
        family, options = FAMILIES[self.family], self.options
        supported = {*ModelOptions.model_fields, "allow_remote_code", *family.option_names}
        if unsupported := options.model_fields_set - supported:
            raise InputError(f"{self.name} has no option {min(unsupported)}")
        if family.runs_remote_code and not options.allow_remote_code:
            raise InputError(
                f"loading {self.name} runs code from its authors: set model.allow_remote_code=true"
            )
        if not (options.python or get_package_version(family.package)):
            hint = get_install_command(family.extra) if family.extra else family.install_hint
            raise InputError(f"{self.name} needs {family.package}: {hint}")
        if self.family == "depthfm" and not options.weights:
            raise InputError("set model.weights to depthfm-v1.ckpt, from ommer-lab.com")


def _hash_path(path: Path) -> str:
    return hash_file(path) if path.is_file() else hash_model_directory(path)


def _check_marigold(directory: Path, step_count: int | None) -> OutputKind:
    """Return the pipeline's output kind. Reject a `step_count` that its scheduler cannot use."""
    scheduler = hub.read_config(directory / "scheduler" / "scheduler_config.json")
    is_leading = scheduler.get("timestep_spacing", "leading") == "leading"
    is_ddim = scheduler.get("_class_name") == "DDIMScheduler"
    if step_count and step_count < 5 and is_leading and is_ddim:
        raise InputError(
            f"this Marigold's scheduler returns noise for model.steps={step_count}: use marigold "
            "or marigold-lcm"
        )
    prediction_type = hub.read_config(directory / "model_index.json").get("prediction_type")
    return "disparity" if prediction_type == "disparity" else "depth"
