"""Serializing a network and its methods' states as safetensors bytes."""

from collections import defaultdict
from collections.abc import Mapping

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from everlearn.errors import ModelError, SettingsError
from everlearn.network.backbone import Backbone
from everlearn.network.factory import find_architectures
from everlearn.network.multi_head import MultiHeadNetwork
from everlearn.network.splitting import copy_module, split_at_points, translate_model_errors
from everlearn.storage.manifest import CUSTOM_MODULE_PREFIX, Manifest

type States = Mapping[str, Mapping[str, Tensor]]
"""Each method's state, by the method's name."""

# No parameter name contains the separator. Nor can a method name, where it starts the options.
STATE_SEPARATOR = ":"
SIGNATURE_STATE_NAME = "module signature"


def serialize_model(network: MultiHeadNetwork, states: States) -> bytes:
    """Return the weights of `network` and the methods' `states` as safetensors bytes."""
    tensors = dict(network.state_dict())
    for method, state in states.items():
        tensors |= {f"{method}{STATE_SEPARATOR}{name}": tensor for name, tensor in state.items()}
    return serialize_tensors(tensors)


def add_module_signature(manifest: Manifest, network: MultiHeadNetwork, states: States) -> States:
    """Return `states`, plus the backbone's signature if `manifest` names a custom module.

    The module's code isn't saved, so `deserialize_model` verifies it by this signature.
    """
    if not manifest.backbone.startswith(CUSTOM_MODULE_PREFIX):
        return states
    signature = network.backbone.compute_signature(manifest.preprocessing.image_size)
    return {**states, SIGNATURE_STATE_NAME: {"embedding": signature}}


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Return `tensors`, on any device and in any layout, as safetensors bytes."""
    # Copy, since safetensors accepts neither channels-last nor shared memory.
    layout = torch.contiguous_format
    return safetensors.torch.save(
        {name: t.detach().to("cpu", memory_format=layout, copy=True) for name, t in tensors.items()}
    )


def deserialize_model(
    manifest: Manifest, content: bytes, module: nn.Module | None = None
) -> tuple[MultiHeadNetwork, States]:
    """Rebuild the network and the methods' states from `manifest` and safetensors `content`.

    `module` supplies the code of a custom backbone. Raise ModelError if it is missing or the
    tensors don't match, and SettingsError if it is passed for a named backbone.
    """
    with torch.random.fork_rng(devices=[]):  # Initialization must not advance the global RNG.
        backbone = _build_untrained_backbone(manifest, module)
    states: dict[str, dict[str, Tensor]] = defaultdict(dict)
    try:
        tensors = safetensors.torch.load(content)
        for key in [key for key in tensors if STATE_SEPARATOR in key]:
            method, _, name = key.partition(STATE_SEPARATOR)
            states[method][name] = tensors.pop(key)
        heads = [
            _build_empty_head(backbone, len(task.classes), tensors.get(f"heads.{index}.weight"))
            for index, task in enumerate(manifest.tasks)
        ]
        network = MultiHeadNetwork(backbone, heads)
        network.load_state_dict(tensors)
    except (SafetensorError, RuntimeError) as error:
        cause = "is damaged: its tensors don't fit its manifest"
        if module is not None:
            cause = "was not made from a module like this one"
        raise ModelError(f"The model {cause}. {error}") from None
    if (expected := states.pop(SIGNATURE_STATE_NAME, {}).get("embedding")) is not None:
        actual = backbone.compute_signature(manifest.preprocessing.image_size)
        if not (actual - expected).norm() <= 0.01 * expected.norm():
            raise ModelError(
                "The model was made from a module whose output differs from that of `module`. "
                "Pass a module with the same forward pass."
            )
    return network, dict(states)


def _build_empty_head(backbone: Backbone, class_count: int, weight: Tensor | None) -> nn.Linear:
    is_pooled = weight is not None and weight.shape[1:] == (backbone.descriptor_dim,)
    width = backbone.descriptor_dim if is_pooled else backbone.embedding_dim
    return nn.utils.skip_init(nn.Linear, width, class_count)


def _build_untrained_backbone(manifest: Manifest, module: nn.Module | None) -> Backbone:
    name, size, parts = manifest.backbone, manifest.preprocessing.image_size, manifest.parts
    if not (name.startswith(CUSTOM_MODULE_PREFIX) and parts):
        if module is not None:
            raise SettingsError(f"This model is built on {name}, and loads without `module`.")
        # Only torchvision's models have `parts`, and a later timm may register the same name.
        return find_architectures(name)[-1 if parts else 0].rebuild_backbone(manifest)
    if module is None:
        class_name = name.removeprefix(CUSTOM_MODULE_PREFIX)
        raise ModelError(
            "This model was made from a custom module, and a model directory contains no code. "
            f"Open it in Python: everlearn.load(path, module={class_name}(…))."
        )
    with translate_model_errors(f"The module {type(module).__name__}", size):
        return split_at_points(
            copy_module(module), size, parts, input_channels=manifest.input_channels
        ).backbone
