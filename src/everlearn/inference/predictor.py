"""The predictor that runs on torch."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from everlearn.data.preprocessing import Normalization
from everlearn.data.transforms import normalize_batch
from everlearn.inference.base_predictor import BasePredictor, Crops, HeadScores
from everlearn.inference.class_statistics import ClassStatistics
from everlearn.network.multi_head import MultiHeadNetwork, compute_logits
from everlearn.storage.manifest import Manifest

type Embeddings = Mapping[int, Tensor]
"""Descriptors by head index. Heads with the same preprocessing share one tensor."""


class Predictor(BasePredictor):
    """Runs `network`, and infers tasks by `statistics`."""

    def __init__(
        self, network: MultiHeadNetwork, manifest: Manifest, statistics: ClassStatistics
    ) -> None:
        self.network, self.manifest, self.statistics = network, manifest, statistics
        self.heads_with_statistics = statistics.heads.unique().tolist()

    def score_crops(self, crops: Crops, heads: Sequence[int]) -> dict[int, HeadScores]:
        """Run the network on `crops`, and return the outputs of `heads`."""
        embeddings, scores = self.embed_crops(crops, heads), {}
        for index in heads:
            outputs = [self.compute_probabilities(index, embeddings)]
            if index in self.heads_with_statistics:
                outputs += self.statistics.score_head(index, embeddings[index])
            scores[index] = HeadScores(*(output.numpy() for output in outputs))
        return scores

    @torch.no_grad()
    def compute_descriptors(self, crops: Crops | Tensor, normalization: Normalization) -> Tensor:
        """Return the descriptors of `crops` under `normalization`."""
        images = normalize_batch(torch.as_tensor(crops), normalization, self.network.device)
        return self.network.compute_descriptors(images)

    def embed_crops(self, crops: Crops | Tensor, heads: Iterable[int]) -> Embeddings:
        """Embed `crops` once for each normalization of `heads`."""
        normalizations = {index: self.manifest.tasks[index].normalisation for index in heads}
        embeddings = {
            each: self.compute_descriptors(crops, each) for each in set(normalizations.values())
        }
        return {index: embeddings[each] for index, each in normalizations.items()}

    @torch.no_grad()
    def compute_probabilities(self, head_index: int, embeddings: Embeddings) -> Tensor:
        """Return one head's calibrated probabilities, of shape (image_count, class_count)."""
        logits = compute_logits(self.network.heads[head_index], embeddings[head_index])
        return (logits / self.manifest.tasks[head_index].temperature).softmax(dim=1).cpu()

    def infer_task(self, embeddings: Embeddings) -> tuple[Tensor, Tensor]:
        """Return each image's most similar head, and its distance from every task."""
        heads = filter(embeddings.__contains__, self.heads_with_statistics)
        return self.statistics.infer_task({index: embeddings[index] for index in heads})
