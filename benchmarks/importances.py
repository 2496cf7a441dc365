"""Time the per-image importances and penalty steps of EWC, MAS and SI against fine-tuning.

    python benchmarks/importances.py DATA --backbone resnet18 --image-size 128

DATA is any task directory. Its images are repeated up to --images. The weights are random, since
only time is measured.
"""

import argparse
from dataclasses import replace
from statistics import median

import torch
from clocks import StepTimer, measure_seconds

import everlearn
from everlearn.config import make_training_config
from everlearn.data.reading import read_task
from everlearn.data.sources import open_source
from everlearn.methods import EWC, MAS, SI, Finetune
from everlearn.progress import SILENT
from everlearn.training.old_tasks import OldTaskData
from everlearn.training.trainer import TaskTrainer
from everlearn.utils.memory import configure_allocator


def main():
    """Parse the arguments, run the benchmark and print its results."""
    configure_allocator()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--preset", default="default")
    parser.add_argument("--images", type=int, default=2000)
    args = parser.parse_args()

    model = everlearn.create(args.backbone, image_size=args.image_size, pretrained=False)
    preprocessing = model.manifest.preprocessing
    images = read_task(open_source(args.data), preprocessing, SILENT)
    config = make_training_config(args.preset, epochs=1, schedule="cosine", flip=True, validation=0)

    def repeat_images(image_count):
        return images.train.select(torch.arange(image_count) * 7 % len(images.train))

    trainer = TaskTrainer(model.state, "task", replace(images, train=repeat_images(256)), config)
    old_tasks = OldTaskData([], {}, [])

    # Interleave the methods, so that drift in machine speed affects them equally.
    timers = {method_class: StepTimer() for method_class in (Finetune, EWC, SI)}
    for _ in range(3):
        for method_class, timer in timers.items():
            trainer.progress = timer
            trainer.fit(method_class(), old_tasks)
    baseline_seconds = median(timers[Finetune].seconds)
    for method_class, timer in timers.items():
        step_seconds = median(timer.seconds)
        print(
            f"{method_class.name} step: {1000 * step_seconds:.0f} ms "
            f"({step_seconds / baseline_seconds - 1:+.0%})"
        )

    lesson = trainer.make_lesson(Finetune(), old_tasks)
    loader = replace(trainer.train_loader, images=repeat_images(args.images))
    epoch_seconds = baseline_seconds * loader.count_steps_per_epoch(config.batch_size)
    for method in (EWC(), MAS()):
        seconds = measure_seconds(lambda method=method: method.consolidate(lesson, loader, {}))
        print(f"{method.name} importances: {seconds:.1f} s ({seconds / epoch_seconds:.1f} epochs)")


if __name__ == "__main__":
    main()
