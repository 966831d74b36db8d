"""Finding out what is installed under the name apex, without importing it."""

import importlib
import importlib.util
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from ignite_bench.common.errors import DeviceError
from ignite_bench.options.config import RunConfig
from ignite_bench.options.precisions import PRECISIONS

SOURCE = "NVIDIA's Apex from github.com/NVIDIA/apex"


class ApexState(Enum):
    """Apex's version string is always 0.1, so these go by its parts."""

    MISSING = "not installed"
    UNRELATED = "the package named apex here is not NVIDIA's, but probably the web toolkit from PyPI"
    WITHOUT_AMP = "installed without apex.amp, which NVIDIA removed in May 2025"
    WITH_AMP = "installed, with apex.amp"


def apex_state() -> ApexState:
    spec = importlib.util.find_spec("apex")
    if spec is None or spec.origin is None:  # no origin: only a folder of that name, such as a clone
        return ApexState.MISSING
    package = Path(spec.origin).parent
    if not (package / "optimizers" / "__init__.py").is_file():
        return ApexState.UNRELATED
    return ApexState.WITH_AMP if (package / "amp" / "__init__.py").is_file() else ApexState.WITHOUT_AMP


def has_cuda_extensions() -> bool:
    return importlib.util.find_spec("amp_C") is not None


def check_apex(config: RunConfig) -> None:
    counterpart = PRECISIONS[str(config.precision)].counterpart if config.uses_apex_amp else None
    state, how_to_install = apex_state(), _how_to_install(config)
    if state is ApexState.MISSING:
        problem = f"NVIDIA Apex is not installed, and PyPI's apex is something else. {how_to_install}"
    elif state is ApexState.UNRELATED:
        problem = f"Apex cannot run: {state.value}. Run pip uninstall apex. {how_to_install}"
    elif state is ApexState.WITHOUT_AMP and counterpart:
        problem = f"Apex is {state.value}. {how_to_install}"
    elif not _will_use_cuda(config):
        problem = "Apex trains only on a CUDA device, and this run has none. Use a machine with an NVIDIA GPU."
    elif config.optimizer == "apex_sgd" and not has_cuda_extensions():
        problem = f"Apex's FusedSGD needs the extension amp_C. {how_to_install}"
    else:
        return
    offers = [f"run --precision {counterpart}"] if counterpart else []
    offers += ["--optimizer sgd"] if config.optimizer == "apex_sgd" else []
    raise DeviceError(f"{problem}\nThe counterpart in plain PyTorch is: {' '.join(offers)}")


def import_from_apex(part: str) -> Any:
    try:
        return importlib.import_module(f"apex.{part}")
    except Exception as error:
        raise DeviceError(
            f"apex.{part} does not import with torch {torch.__version__}: {error}. Rebuild Apex for this torch."
        ) from error


def _will_use_cuda(config: RunConfig) -> bool:
    return config.device != "cpu" and torch.cuda.is_available()


def _how_to_install(config: RunConfig) -> str:
    if config.optimizer != "apex_sgd":
        return f"Install {SOURCE} at tag 25.04, the last with apex.amp, which needs no compiled extension."
    if not config.uses_apex_amp:
        return f"Build {SOURCE} with --cpp_ext and --cuda_ext."
    advice = f"Build {SOURCE} at tag 25.04, the last with apex.amp, with --cpp_ext and --cuda_ext."
    if int((torch.version.cuda or "0").partition(".")[0]) >= 13:
        advice += " CUDA 13 has dropped compute_70, so first remove each -gencode for it from Apex's setup.py."
    return advice
