"""Heatmaps of the image regions that favor one class over another."""

import torch
from torch import Tensor

from everlearn.network.multi_head import MultiHeadNetwork, compute_logits


def compute_evidence(
    network: MultiHeadNetwork, images: Tensor, head_index: int, favored: Tensor, other: Tensor
) -> Tensor:
    """Return each position's share of the logit of class `favored` minus that of `other`.

    The share is the first-order loss if the position's input to the last stage were replaced by the
    image's mean position. The result is (image_count, height, width), with a maximum of 1 or 0.
    """
    backbone = network.backbone
    start = backbone.last_stage_index
    with torch.inference_mode(False), torch.enable_grad():
        inputs = backbone.forward_features(images, stop=start).detach().clone().requires_grad_()
        logits = compute_logits(
            network.heads[head_index], network.compute_descriptors(inputs, start)
        )
        pair = logits.gather(1, torch.stack([favored, other], dim=1).to(logits.device))
        (gradients,) = torch.autograd.grad((pair[:, 0] - pair[:, 1]).sum(), inputs)
    grid, gradient_grid = (
        backbone.to_feature_grid(x).float() for x in (inputs.detach(), gradients)
    )
    shares = (gradient_grid * (grid - grid.mean(dim=(2, 3), keepdim=True))).sum(dim=1).relu()
    return (shares / shares.amax(dim=(1, 2), keepdim=True).clamp_min(1e-30)).cpu()
