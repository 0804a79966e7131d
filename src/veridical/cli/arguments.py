"""Arguments and options shared by several commands."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option
from typer.core import TyperGroup, TyperOption

from veridical.core.errors import InputError

Data = Annotated[
    str,
    Option(metavar="DATA", help="An image, video, directory, dataset directory or NAME:PATH."),
]
Probes = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="A probe to run, or all. By default, a quick suite."),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="OWNER.OPTION=VALUE", help="Set a probe, model or data option."),
]
Limit = Annotated[int | None, Option(metavar="N", help="Use N evenly spaced inputs.")]
Seed = Annotated[int, Option(metavar="N", help="The seed of the random stimuli.")]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run directory.")]
OutputRunPath = Annotated[
    Path | None, Option(metavar="DIR", help="The run directory. By default, under runs/.")
]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16", "int8"],
    Option(help="auto is the fastest that matches fp32, or bf16 for a language model."),
]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]


class StrictGroup(TyperGroup):
    """Rejects a repeated single-value option. By default, the parser keeps the last value."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        """Resolve the subcommand, and check its arguments for repeated options."""
        name, command, arguments = super().resolve_command(ctx, args)
        if command is not None:
            context = command.context_class(command, parent=ctx, resilient_parsing=True)
            _, _, parameters = command.make_parser(context).parse_args(list(arguments))
            for option, count in Counter(parameters).items():
                is_option = isinstance(option, TyperOption) and not option.is_flag
                if count > 1 and is_option and not option.multiple:
                    raise InputError(
                        f"{option.opts[0]} is given {count} times, but takes only one value"
                    )
        return name, command, arguments


def parse_options(settings: list[str] | None) -> dict[str, str]:
    """Parse the KEY=VALUE arguments of `--set`."""
    options = {}
    for setting in settings or ():
        key, separator, value = setting.partition("=")
        if not separator:
            raise InputError(f"--set {setting} has no value; for example: --set collapse.alpha=0.6")
        options[key.strip()] = value.strip()
    return options
