"""What the user asked for, and what a run resolved it to."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, NoReturn, get_args

from ignite_bench.common.errors import ConfigError
from ignite_bench.options import declarations as groups
from ignite_bench.options.callables import stored_name
from ignite_bench.options.declarations import Open
from ignite_bench.options.option import Option, Trait, find_option, parse_option
from ignite_bench.options.recipes import ADAMW_DEFAULTS, DEFAULT_RECIPE, RECIPES, Recipe


@dataclass(frozen=True, kw_only=True)
class _AllOptions(
    groups.OutputOptions[Open],
    groups.DeviceOptions[Open],
    groups.SpeedOptions[Open],
    groups.PrecisionOptions[Open],
    groups.OptimizerOptions[Open],
    groups.LengthOptions[Open],
    groups.WorkloadOptions[Open],  # a dataclass lists its last base's fields first
):
    @property
    def chosen_recipe(self) -> Recipe:
        return RECIPES[str(self.recipe or DEFAULT_RECIPE)]

    @property
    def model_name(self) -> Any:
        return stored_name(self.model)

    @property
    def subject(self) -> Any:
        """What is trained, as it was given."""
        return self.workload or self.model

    @property
    def uses_apex_amp(self) -> bool:
        return str(self.precision).startswith("apex")

    @property
    def uses_apex(self) -> bool:
        return self.uses_apex_amp or self.optimizer == "apex_sgd"

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"model": self.model_name, "workload": stored_name(self.workload)}


@dataclass(frozen=True, kw_only=True)
class RunConfig(_AllOptions[None]):
    """The checked options of one run. None leaves an option to the recipe, the device or the data."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, UNSET[name] if value is None else parse_option(name, OPTIONS[name], value))
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.workload:
            self.refuse(Trait.NEEDS_IMAGES, "applies to the built-in image classifiers, not to --workload")
        if self.inference:
            self.refuse(Trait.NEEDS_TRAINING | Trait.BUILDS_OPTIMIZER, "applies to training, not to --inference")
        if self.dataset_path is None:
            self.refuse(Trait.PICKS_LABELS, "needs a dataset's path")
        if self.dataset == "synthetic" and self.dataset_path is not None:
            raise ConfigError("--dataset synthetic reads no files. Leave out either the path or --dataset.")
        if self.dataset not in (None, "synthetic") and self.dataset_path is None:
            raise ConfigError(
                f"--dataset {self.dataset} needs a path. Give the folder that holds it, or one to download it into."
            )
        if self.dataset_path is not None and self.chosen_recipe.fixed_batch_steps:
            raise ConfigError(f"--recipe {self.recipe} reads no files. Leave out the path, or choose another recipe.")
        if (self.node_rank or 0) >= (self.nnodes or 1):
            raise ConfigError(f"--node_rank counts from 0, so {self.node_rank} needs a larger --nnodes.")
        if self.target_accuracy and self.evaluate == "none":
            raise ConfigError("--target_accuracy needs evaluation. Leave out --evaluate none.")
        if self.resume and self.checkpoint_dir is None:
            raise ConfigError("--resume needs the checkpoints' folder. Add --checkpoint_dir.")

    def refuse(self, traits: Trait, cause: str) -> None:
        """Raises if an option with one of `traits` is given."""
        for name in options_with(traits):
            if getattr(self, name) != UNSET[name]:
                raise ConfigError(f"--{name} {cause}. Leave it out.")

    def optimizer_defaults(self) -> dict[str, Any]:
        defaults = {name: self.chosen_recipe.defaults.get(name) for name in options_with(Trait.BUILDS_OPTIMIZER)}
        fused = {"fused_optimizer": not self.stock or self.optimizer == "apex_sgd"}
        return defaults | fused | (ADAMW_DEFAULTS if self.optimizer == "adamw" else {})

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "RunConfig":
        """Like the constructor, but an unknown name gets a ConfigError with a suggestion."""
        for name in options:
            find_option(name, OPTIONS)
        return cls(**options)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "RunConfig":
        """A copy in which `defaults` fill the options that are still open."""
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def given_options(self) -> dict[str, Any]:
        """Those that are not left at their defaults."""
        return {name: value for name, value in self.to_dict().items() if value != UNSET[name]}


@dataclass(frozen=True, kw_only=True)
class Settings(_AllOptions[NoReturn]):
    """The options of a run once none is open. None now means that an option does not apply."""

    def __post_init__(self) -> None:
        idle = Trait.NEEDS_IMAGES if self.workload else Trait.NONE
        idle |= Trait.BUILDS_OPTIMIZER if (self.workload or self.inference) and not self.optimizer else Trait.NONE
        needed = [f.name for f in fields(self) if Open in get_args(f.type) and f.name not in options_with(idle)]
        if unresolved := [name for name in needed if getattr(self, name) is None]:
            raise TypeError(f"Nothing has resolved {', '.join(unresolved)}.")

    @property
    def step_size(self) -> int:
        """The samples that a rank takes in a step."""
        return self.batch_size * self.accumulate

    @property
    def world_size(self) -> int:
        return self.global_batch_size // self.step_size


OPTIONS: dict[str, Option] = {declared.name: declared.metadata["option"] for declared in fields(_AllOptions)}
UNSET: dict[str, Any] = {declared.name: declared.default for declared in fields(_AllOptions)}


@cache
def options_with(traits: Trait) -> tuple[str, ...]:
    """The names of those that have any of `traits`."""
    return tuple(name for name, option in OPTIONS.items() if option.traits & traits)


def without(traits: Trait, options: Mapping[str, Any]) -> dict[str, Any]:
    left_out = set(options_with(traits))
    return {name: value for name, value in options.items() if name not in left_out}
