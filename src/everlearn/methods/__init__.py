"""The continual learning methods, and the types that a new one is written against."""

from everlearn.data.loader import Batches
from everlearn.methods.afa import AFA, AFAAdv, AFAMmd
from everlearn.methods.afa_plus import AFAPlus
from everlearn.methods.base import Lesson, Method, Needs, Regulariser, State, Step
from everlearn.methods.baselines import LDA, Features, Finetune, FinetuneFC
from everlearn.methods.ebll import EBLL
from everlearn.methods.ewc import EWC
from everlearn.methods.joint import Joint
from everlearn.methods.lwf import LwF
from everlearn.methods.mas import MAS
from everlearn.methods.si import SI

__all__ = [
    "AFA",
    "EBLL",
    "EWC",
    "LDA",
    "MAS",
    "SI",
    "AFAAdv",
    "AFAMmd",
    "AFAPlus",
    "Batches",
    "Features",
    "Finetune",
    "FinetuneFC",
    "Joint",
    "Lesson",
    "LwF",
    "Method",
    "Needs",
    "Regulariser",
    "State",
    "Step",
]
