"""Errors that a user can correct. The command prints them without a traceback."""


class EverlearnError(Exception):
    """The base of every error that everlearn raises explicitly."""


class DataError(EverlearnError):
    """Images or labels are missing, unreadable or invalid."""


class ModelError(EverlearnError):
    """A model directory or a backbone can't be read, written or used."""


class SettingsError(EverlearnError):
    """An option is unknown, out of range or incompatible with the model."""


class TrainingError(EverlearnError):
    """A task was not learned. The model is unchanged."""


class OutOfMemory(EverlearnError, MemoryError):
    """An allocation failed on the host or the device. The model is unchanged."""
