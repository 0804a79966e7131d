"""Imports OpenVINO without triggering its telemetry."""

import sys
from importlib import import_module
from types import ModuleType

from veridical.core.errors import InputError

_CONVERTER_MODULE = "openvino.tools.ovc"


def import_openvino() -> ModuleType:
    """Import `openvino` without its model converter, whose import sends telemetry to Intel."""
    is_blocked = sys.modules.setdefault(_CONVERTER_MODULE, None) is None  # type: ignore[arg-type]
    try:
        return import_module("openvino")
    except ModuleNotFoundError:
        raise InputError("OpenVINO is not installed: pip install openvino") from None
    finally:
        if is_blocked:
            del sys.modules[_CONVERTER_MODULE]
