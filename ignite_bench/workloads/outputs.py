"""Finding the logits in what a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

MAIN_NAMES = ("logits", "out", "output", "pred", "prediction", "predictions", "scores")
# By the class that torchvision returns. The weights are those of each model's authors.
AUXILIARY_WEIGHTS = {"GoogLeNetOutputs": 0.3, "InceptionOutputs": 0.4}


def heads_of(output: Any, classes: int | None = None) -> list[Tensor]:
    """The main one first. With `classes`, only the tensors that have that many columns."""
    if isinstance(output, Tensor):
        return [output]
    fields = output if isinstance(output, Mapping) else {name: getattr(output, name, None) for name in MAIN_NAMES}
    named: list[Any] = [fields[name] for name in MAIN_NAMES if isinstance(fields.get(name), Tensor)][:1]
    others = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and all(leaf is not n for n in named)]
    return named + [leaf for leaf in others if classes is None or leaf.shape[1:] == (classes,)]


def auxiliary_weight(output: Any) -> float | None:
    return AUXILIARY_WEIGHTS.get(type(output).__name__)
