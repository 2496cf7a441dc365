"""Joining concurrent requests into batches, on one inference thread."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from everlearn.config import INFERENCE_BATCH_SIZE
from everlearn.data.decoding import DecodedImage
from everlearn.inference.base_predictor import BasePredictor, HeadScores
from everlearn.utils.memory import translate_out_of_memory

type Scores = list[tuple[int, HeadScores]]


@dataclass(frozen=True)
class _Job:
    predictor: BasePredictor
    images: Sequence[DecodedImage]
    heads: list[int]
    result: asyncio.Future[Scores]


class Batcher:
    """Runs whatever is waiting as soon as the network is free, so a lone request never waits."""

    def __init__(self, on_batch: Callable[[int], object]) -> None:
        self.jobs, self.has_jobs, self.on_batch = deque[_Job](), asyncio.Event(), on_batch
        self.executor = ThreadPoolExecutor(1, "inference")

    async def score_images(
        self, predictor: BasePredictor, images: Sequence[DecodedImage], heads: list[int]
    ) -> Scores:
        """Return the scores of `heads` for `images`, of which there is at most one batch."""
        job = _Job(predictor, images, heads, asyncio.get_running_loop().create_future())
        self.jobs.append(job)
        self.has_jobs.set()
        return await job.result

    async def run_forever(self) -> None:
        """Serve the queue until this task is cancelled."""
        while await self.has_jobs.wait():
            self.has_jobs.clear()
            while self.jobs:
                await self._run_batch(self._pop_batch())

    def _pop_batch(self) -> list[_Job]:
        """Take the leading jobs that fit one batch and one version of the model."""
        batch = [self.jobs.popleft()]
        room = INFERENCE_BATCH_SIZE - len(batch[0].images)
        while self.jobs and self.jobs[0].predictor is batch[0].predictor:
            if (room := room - len(self.jobs[0].images)) < 0:
                break
            batch.append(self.jobs.popleft())
        return batch

    async def _run_batch(self, batch: list[_Job]) -> None:
        self.on_batch(sum(len(job.images) for job in batch))
        scoring = asyncio.get_running_loop().run_in_executor(self.executor, _score_jobs, batch)
        await asyncio.wait([scoring])
        for index, job in enumerate(batch):
            if job.result.cancelled():
                continue
            if error := scoring.exception():
                job.result.set_exception(error)
            else:
                job.result.set_result(scoring.result()[index])


@translate_out_of_memory()
def _score_jobs(batch: list[_Job]) -> list[Scores]:
    predictor, images = batch[0].predictor, [image for job in batch for image in job.images]
    heads = sorted({index for job in batch for index in job.heads})
    scores, results, start = predictor.run_on_crops(predictor.score_crops, images, heads), [], 0
    for job in batch:
        rows = slice(start, start := start + len(job.images))
        results.append([(index, scores[index][rows]) for index in job.heads])
    return results
