"""What must hold for every declaration, including those that are yet to be added."""

import runpy
from dataclasses import replace

import pytest
from support import ROOT, resolved

from ignite_bench import RunConfig
from ignite_bench.options.config import OPTIONS
from ignite_bench.options.recipes import RECIPES
from ignite_bench.training.optimizers import OPTIMIZERS
from ignite_bench.training.passes.ranks import STRATEGIES
from ignite_bench.training.schedules import SCHEDULES


@pytest.mark.parametrize("recipe", RECIPES)
def test_resolved_settings_are_options_that_we_take(recipe):
    settings, _ = resolved(recipe=recipe)
    assert RunConfig(**settings.to_dict()).to_dict() == settings.to_dict()


def test_settings_refuse_an_option_that_is_still_open():
    settings, _ = resolved()
    assert replace(settings, max_time=None).max_time is None
    with pytest.raises(TypeError, match="Nothing has resolved batch_size, lr"):
        replace(settings, lr=None, batch_size=None)


@pytest.mark.parametrize(
    ("name", "table"), [("optimizer", OPTIMIZERS), ("lr_schedule", SCHEDULES), ("sync", STRATEGIES)]
)
def test_each_choice_has_its_row(name, table):
    assert set(OPTIONS[name].kind.names) - {"workload"} == table.keys()


def test_the_manuals_table_comes_from_the_declarations():
    page = runpy.run_path(ROOT / "docs/option_table.py")["page"]()
    assert page == (ROOT / "docs/reference/options.md").read_text()
