"""The baselines without regularization, which differ only in what they train."""

from everlearn.methods.base import Method


class Features(Method):
    """Train only the new head. Old tasks' outputs stay bit-identical."""

    name = "features"
    trains = "head"


class LDA(Method):
    """Build the default method's head from class statistics, and leave the backbone unchanged."""

    name = "lda"
    trains = "head"

    @property
    def uses_discriminant(self) -> bool:
        return True


class Finetune(Method):
    """Train the backbone and the new head, with no protection against forgetting."""

    name = "finetune"


class FinetuneFC(Method):
    """Train only the shared classifier, or the last stage where there is none."""

    name = "finetune-fc"
    trains = "classifier"
