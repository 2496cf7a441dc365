"""Continual learning of image classifiers: add tasks and classes without the old images."""

import lazy_loader

# Most exports import torch, which takes seconds that `--help` and `info` should not pay.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
