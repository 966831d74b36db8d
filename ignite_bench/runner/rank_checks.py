"""What the ranks settle among themselves before they train."""

from ignite_bench.common.errors import ConfigError, DataError
from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.options.config import Settings, options_with, without
from ignite_bench.options.option import Trait


def check_ranks_agree(settings: Settings, fingerprint: str | None) -> None:
    """Nodes are started one by one, and a difference between them would give a hang or a wrong figure."""
    options = without(Trait.FREE_BY_RANK | Trait.OUTPUT, settings.to_dict())
    options |= {name: bool(getattr(settings, name)) for name in options_with(Trait.ON_FOR_ALL_RANKS)}
    everyone = from_all_ranks((options, fingerprint))
    first_options, first_fingerprint = everyone[0]
    for rank, (options, fingerprint) in enumerate(everyone):
        if fingerprint != first_fingerprint:
            raise DataError(f"Ranks 0 and {rank} have different data. Give every node the same copy.")
        for name, value in options.items():
            if value != first_options[name]:
                raise ConfigError(
                    f"--{name} is {first_options[name]} on rank 0 and {value} on rank {rank}. "
                    "Give every node the same value."
                )
