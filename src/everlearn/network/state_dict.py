"""Reading a user's checkpoint without executing code, and loading it into a model."""

import pickle
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from everlearn.errors import ModelError
from everlearn.utils.memory import translate_out_of_memory

type Weights = Mapping[str, Tensor]

SAVE_ADVICE = "Write the weights alone, with torch.save(model.state_dict(), FILE)."
LOSS_TENSOR_NAME = re.compile("loss|criterion|class_weight")


class _Placeholder:
    """Replaces every class and function that a checkpoint names and torch doesn't allowlist.

    Training scripts save arguments, paths and metrics beside the weights. None is needed, so none
    is imported or constructed.
    """

    def __new__(cls, *args: object) -> Any:
        # Pickle creates a value, which may be a key, from arguments, and a container empty.
        return super().__new__(cls) if args else _create_mapping()

    def __setstate__(self, state: object) -> None:
        """Discard `state`."""


def _create_mapping(*args: object) -> Mapping[Any, Any]:
    """Return a Counter, the one mapping that torch lets take both items and any state."""
    mapping: Any = Counter()
    mapping.__setstate__ = lambda state: None
    return mapping


# Defined here because it references `_create_mapping`.
CONTAINER_FACTORIES: dict[str, Any] = {
    "collections.defaultdict": _create_mapping,
    "collections.deque": lambda *args: [],
}


def read_checkpoint(file: Path) -> object:
    """Load a torch or safetensors `file` without executing code, or raise ModelError."""
    if not file.is_file():
        raise ModelError(f"There is no checkpoint file at {file}.")
    try:
        with translate_out_of_memory():
            if file.suffix == ".safetensors":
                return safetensors.torch.load_file(file)
            names = get_unsafe_globals_in_checkpoint(file) if is_zipfile(file) else []
            with safe_globals([(CONTAINER_FACTORIES.get(n, _Placeholder), n) for n in names]):
                return torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # Unpickling raises errors of almost any type.
        cause = "is damaged, is not a checkpoint, or is in the format that torch wrote before 1.6"
        if isinstance(error, pickle.UnpicklingError) and is_zipfile(file):
            cause = "has data that torch.load(weights_only=True) rejects, as it could run code"
        raise ModelError(f"{file} {cause}. {SAVE_ADVICE}") from error


def find_state_dicts(checkpoint: object, key: str | None) -> dict[str, Weights]:
    """Return the state dicts in `checkpoint` by key, or only the one under `key` if given.

    The checkpoint itself has the key "". Raise ModelError if there is none.
    """
    entries = {"": checkpoint, **checkpoint} if isinstance(checkpoint, Mapping) else {}
    state_dicts = {name: value for name, value in entries.items() if _is_state_dict(value)}
    if selected := {name: value for name, value in state_dicts.items() if key in (None, name)}:
        return selected
    keys = [name for name in entries if name and isinstance(name, str)][:9]
    location = f" under {key!r}" if key else ""
    raise ModelError(
        f"The checkpoint has no state_dict{location}.{f' Its keys are {keys}.' if keys else ''} "
        f"A pickled module isn't opened, since that could run code. {SAVE_ADVICE}"
    )


def _is_state_dict(entry: Any) -> bool:
    pairs = entry.items() if isinstance(entry, Mapping) else ()
    return bool(pairs) and all(isinstance(n, str) and isinstance(v, Tensor) for n, v in pairs)


def load_weights(model: nn.Module, weights: Weights) -> str | None:
    """Load `weights` into `model`, and return a description of any mismatch, or else None."""
    expected = model.state_dict()
    first_name = next(iter(expected))
    # DataParallel, torch.compile and Lightning each add a prefix to the names.
    prefix = min(
        (n.removesuffix(first_name) for n in weights if n.endswith(first_name)), key=len, default=""
    )
    matched: Weights = {
        n.removeprefix(prefix): value for n, value in weights.items() if n.startswith(prefix)
    }
    matched = _unwrap_head(model, matched)
    if not all(value.isfinite().all() for value in matched.values()):
        return "some of its weights are not finite"
    for name, value in expected.items():
        if (shape := matched.get(name, value).shape) != value.shape:
            return f"its {name} is {list(shape)}, and should be {list(value.shape)}"
    missing, unexpected = model.load_state_dict(matched, strict=False)
    unexpected += [
        n for n in weights if not n.startswith(prefix) and _affects_output(n, weights[n])
    ]
    errors = [f"it lacks {name}" for name in missing[:1]]
    return " and ".join(errors + [f"it has an unknown {name}" for name in unexpected[:1]]) or None


def _unwrap_head(model: nn.Module, weights: Weights) -> Weights:
    """Rename a head that was saved in another `nn.Sequential`, as `fc.1` behind a Dropout is."""
    linear_names = (name for name, layer in model.named_modules() if isinstance(layer, nn.Linear))
    *_, head = "", *linear_names
    unknown_modules = {
        name.rpartition(".")[0] for name in weights.keys() - model.state_dict().keys()
    }
    if f"{head}.weight" in weights or len(unknown_modules) != 1:
        return weights
    saved_prefix, container = f"{unknown_modules.pop()}.", re.sub(r"(\.\d+)+$", "", head)
    if not saved_prefix.startswith(f"{container}."):
        return weights
    return {
        re.sub(f"^{re.escape(saved_prefix)}", f"{head}.", n): value for n, value in weights.items()
    }


def _affects_output(name: str, value: Tensor) -> bool:
    """Return whether a tensor outside the model's prefix could affect predictions.

    A layer, a normalization or a temperature could. A step counter or a loss weight can't.
    """
    if value.ndim > 1 or name.endswith(("mean", "std")):
        return True
    return value.is_floating_point() and not LOSS_TENSOR_NAME.search(name)
