"""The config's optimizer, and an optimizer's state in a checkpoint."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from everlearn.methods.base import Lesson, StateDict


def make_default_optimizer(lesson: Lesson, learning_rate: float) -> Optimizer:
    """Return the fused SGD or AdamW optimizer of θ and the heads that `lesson.config` names."""
    weights = [*lesson.weights.values(), *lesson.network.heads.parameters()]
    decay = lesson.config.weight_decay
    if lesson.config.optimizer == "sgd":
        return torch.optim.SGD(weights, learning_rate, 0.9, weight_decay=decay, fused=True)
    return torch.optim.AdamW(weights, learning_rate, weight_decay=decay, fused=True)


def get_optimizer_state(optimizer: Optimizer, module: nn.Module) -> StateDict:
    """Return the weights that `optimizer` trains and its state, by their names in `module`."""

    def filter_numeric(values: StateDict) -> StateDict:
        return {key: v for key, v in values.items() if isinstance(v, Tensor | int | float)}

    weights = _get_named_weights(optimizer, module)
    return {
        "weights": weights,
        "state": {name: filter_numeric(optimizer.state.get(w, {})) for name, w in weights.items()},
        "param_groups": [filter_numeric(group) for group in optimizer.param_groups],
    }


def load_optimizer_state(optimizer: Optimizer, module: nn.Module, state: StateDict) -> None:
    """Restore the result of `get_optimizer_state`.

    `Optimizer.load_state_dict` would cast bfloat16 state to the weights' dtype.
    """
    for name, weight in _get_named_weights(optimizer, module).items():
        weight.detach().copy_(state["weights"][name])
        optimizer.state[weight].update(state["state"][name])
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        group.update(saved)


def _get_named_weights(optimizer: Optimizer, module: nn.Module) -> dict[str, Tensor]:
    names = {weight: name for name, weight in module.named_parameters()}
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return {names.get(weight, str(index)): weight for index, weight in enumerate(weights)}
