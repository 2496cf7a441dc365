"""The preprocessing settings, which are saved with the model."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from everlearn.config import StoredRecord

MAX_IMAGE_SIZE = 2048

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
ResizeMode = Literal["stretch", "quick", "exact", "squash"]
"""exact is torchvision's `Resize(n)`, and squash is `Resize((n, n))`. quick and stretch are their
counterparts that decode a large JPEG at a reduced size."""


SampleType = Literal["integer", "float", "pnm"]
"""A high-bit-depth image's sample type. pnm is PGM, rescaled from its maxval to 65,535."""
IntensityRanges = dict[SampleType, tuple[float, float]] | Literal["legacy"]
"""The sample values that become black and white. legacy is the rule of model formats 1 to 3."""


# Outside these bounds, normalized pixels overflow in the network.
Mean = Annotated[float, Field(ge=-1e3, le=1e3)]
Std = Annotated[float, Field(ge=1e-4, le=1e3)]


class Normalization(StoredRecord):
    """Per-channel RGB mean and standard deviation, for pixel values in [0, 1]."""

    mean: tuple[Mean, Mean, Mean]
    std: tuple[Std, Std, Std]


class Preprocessing(StoredRecord):
    """Resize the short side to `short_side`, then center-crop a square of `image_size`."""

    image_size: int = Field(ge=16, le=MAX_IMAGE_SIZE)
    short_side: int = Field(le=2 * MAX_IMAGE_SIZE)
    resize: ResizeMode = "quick"
    interpolation: Interpolation
    normalisation: Normalization

    @model_validator(mode="after")
    def _check_crop(self) -> Self:
        if self.short_side < self.image_size:
            raise ValueError(
                f"short_side can't be less than image_size ({self.image_size}), "
                f"got {self.short_side}"
            )
        return self

    @property
    def keeps_whole_frame(self) -> bool:
        """Whether the whole image is resized to the square, with no crop."""
        return self.resize in ("stretch", "squash") and self.short_side == self.image_size

    def with_whole_frame(self) -> Self:
        """Return the preprocessing that resizes all of an image to the square, with no crop."""
        return self.model_copy(update={"resize": "stretch", "short_side": self.image_size})
