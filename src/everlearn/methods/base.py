"""The `Method` base class, and the arguments of its hooks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from everlearn.config import TrainingConfig
from everlearn.data.loader import AugmentedSampler, Batches
from everlearn.network.multi_head import Activations, MultiHeadNetwork

Weight = Annotated[float, Field(ge=0, le=1e30)]  # Above that, a loss overflows float32.
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1)]

type State = Mapping[str, Tensor]
"""The tensors that a method keeps between tasks, which are saved with the model."""

type StateDict = dict[str, Any]
"""A checkpoint's content: tensors and JSON values, in nested dicts and lists."""


class Needs(Enum):
    """What a method must have of an old task in order to protect it."""

    NOTHING = auto()
    IMAGES_ONCE = auto()
    """`consolidate` must have seen the task's images, or a sample of them."""
    TO_WATCH = auto()
    """The method must have been running while the task was learned."""
    IMAGES_ALWAYS = auto()


@dataclass(frozen=True)
class Lesson:
    """The networks, data and config with which one task is learned."""

    network: MultiHeadNetwork
    """The student. Its last head is the new task's, already warmed up."""
    teacher: MultiHeadNetwork
    """The network from before this task. It never changes."""
    frozen_stage_count: int
    """The number of frozen backbone stages."""
    task: Batches
    old_heads: list[int]
    """The indices of the heads to protect."""
    old_tasks: list[Batches]
    """The old tasks' images, for a method with `Needs.IMAGES_ALWAYS`."""
    config: TrainingConfig
    rate: float
    """The peak learning rate."""
    pace: float
    """`rate` over the default learning rate, for a method with its own optimizer."""
    make_sampler: Callable[[int], AugmentedSampler]
    """Returns the training batches of a given size."""
    input_stage: int
    """The stage whose input those batches are: 0 for images, and later for cached features."""

    @property
    def weights(self) -> dict[str, nn.Parameter]:
        """The trained backbone weights θ by name. No head is among them."""
        return self.network.backbone.get_trainable_weights(self.frozen_stage_count)


@dataclass
class Step:
    """One batch: the labeled images, followed by the method's extra images."""

    labels: Tensor
    student: Activations
    teacher: Activations | Any = None  # `| None` would force a None check on every method.
    """The teacher's activations on the same batch, or None unless `uses_teacher` is set."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """Values to log that are not losses."""


@dataclass
class Method:
    """A continual learning method. Its dataclass fields are its options, and hooks are optional.

    Each task gets a fresh instance. The training loop adds the new task's cross-entropy itself.
    """

    name: ClassVar[str]
    trains: ClassVar[Literal["head", "classifier", "backbone"]] = "backbone"
    uses_teacher: ClassVar[bool] = False
    needs: ClassVar[Needs] = Needs.NOTHING

    @property
    def on_trial(self) -> bool:
        """Whether the trained backbone is kept only if it beats the unchanged one."""
        return False

    @property
    def uses_discriminant(self) -> bool:
        """Whether the head is built from class statistics, and is not a linear probe."""
        return False

    @property
    def token_fraction(self) -> float:
        """The fraction of a ViT's cached patch tokens in a step. With 0, steps run on images."""
        return 0

    @property
    def adds_images(self) -> bool:
        """Whether the class defines `extra_images`, which cached features can't be joined with."""
        return type(self).extra_images is not Method.extra_images

    @property
    def resumes(self) -> bool:
        """Whether training can resume from a checkpoint. A subclass must define `running_state`."""
        cls = type(self)
        return cls.__module__.startswith("everlearn.") or "running_state" in vars(cls)

    def prepare(self, lesson: Lesson, state: State) -> None:
        """Initialize from `lesson` and the stored `state`, before the first step."""

    def make_optimizer(self, lesson: Lesson, state: State) -> Optimizer | None:
        """Return an optimizer in place of the config's, or None. Only its weights are trained."""
        return None

    def extra_images(self, images: Tensor) -> Tensor | None:
        """Return images to append to the batch `images`, or None."""
        return None

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Return the named, weighted loss terms of `step`, which are added to the cross-entropy."""
        return {}

    def adjust_gradients(self) -> None:
        """Read or change the weights' gradients, before clipping and the optimizer's step."""

    def running_state(self) -> Iterable[Tensor]:
        """Return the method's tensors that change between steps. Resuming fills them in place."""
        return ()

    def state_dict(self) -> StateDict:
        """Return the method's part of a checkpoint."""
        return {"running_state": list(self.running_state())}

    def can_load(self, state: StateDict) -> bool:
        """Return whether the shapes and dtypes of `running_state()` match those in `state`."""
        try:
            actual = [(tensor.shape, tensor.dtype) for tensor in self.running_state()]
        except AttributeError, LookupError, TypeError:  # The first step creates the tensors.
            return False
        return actual == [(tensor.shape, tensor.dtype) for tensor in state["running_state"]]

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`, after `prepare`."""
        for tensor, saved in zip(self.running_state(), state["running_state"], strict=True):
            tensor.detach().copy_(saved)

    def consolidate(self, lesson: Lesson, task: Batches, state: State) -> State:
        """Return the state that protects `task` too, leaving the given tensors as they are.

        It is called after the last step and, before `prepare`, for each sample of an old task.
        """
        return state


@dataclass
class Regulariser(Method):
    """A method with a regularization `strength`. At 0 it equals fine-tuning."""

    strength: Weight = 1.0
