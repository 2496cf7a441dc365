"""Opening a model directory or an ONNX file, and following the versions that are saved there."""

import gc
import logging
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import everlearn
from everlearn.classifier import Classifier
from everlearn.errors import EverlearnError, SettingsError
from everlearn.storage.model_directory import read_manifest

COLLECTIONS_PER_RELOAD = 2

logger = logging.getLogger("everlearn.serving")


def open_classifier(path: Path, **hardware: Any) -> Classifier:
    """Load the model directory or ONNX file `path`. `hardware` is as for `load`."""
    if path.is_dir() or path.suffix.lower() != ".onnx":
        read_manifest(path)  # A mistyped path should fail before torch is imported.
        if not find_spec("torch"):
            raise SettingsError(f"{path} is a model directory, which needs torch. Give its export.")
        return everlearn.load(path, **hardware)
    if hardware.get("device") not in (None, "cpu") or hardware.get("precision") == "bfloat16":
        raise SettingsError("An ONNX file runs on the CPU, in the precision of its export.")
    return everlearn.load_onnx(path)


class ModelWatcher:
    """Holds the latest intact version at `path`, which it only reads."""

    def __init__(self, path: Path, **hardware: Any) -> None:
        self.path, self.hardware = path, hardware
        self.signature = self._read_signature()
        self.classifier = self._load()
        self.pending_collections = 0
        self.is_stale = False
        """Whether the files hold a newer version that failed to load."""

    def reload_if_changed(self) -> None:
        """Replace `classifier` if the files have changed, and keep it if they are damaged."""
        if self.pending_collections:  # A network is in reference cycles, until its requests end.
            self.pending_collections -= 1
            gc.collect()
        if (signature := self._read_signature()) == self.signature:
            return
        self.signature, self.pending_collections = signature, COLLECTIONS_PER_RELOAD
        try:
            self.classifier, self.is_stale = self._load(), False
            logger.info("Serving version %s.", self.classifier.manifest.version)
        except Exception as error:  # No fault of a new version may stop the old one.
            self.is_stale = True
            is_expected = isinstance(error, EverlearnError)
            logger.error("Keeping the old version: %r", str(error), exc_info=not is_expected)

    def _load(self) -> Classifier:
        classifier = open_classifier(self.path, **self.hardware)
        if not classifier.tasks:
            raise SettingsError(f"{self.path} has no task to serve.")
        # One pass proves that the version runs, and spares the first request its set-up.
        classifier.predict(np.zeros((8, 8, 3), np.uint8), classifier.tasks)
        return classifier

    def _read_signature(self) -> set[tuple[int, int, int]]:
        """Identify the state of the files. A running add's hidden files don't count."""
        signature = set()
        for file in self.path.glob("[!.]*") if self.path.is_dir() else [self.path]:
            with suppress(OSError):  # A save may delete the file meanwhile.
                status = file.stat()
                signature.add((status.st_ino, status.st_size, status.st_mtime_ns))
        return signature
