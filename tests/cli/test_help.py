import re

import pytest

from ignite_bench.cli.commands import COMMANDS
from ignite_bench.cli.main import main
from ignite_bench.options.config import OPTIONS


@pytest.fixture
def printed(capsys):
    def printed(*words):
        assert main(words) == 0
        return capsys.readouterr().out

    return printed


def test_the_help_of_run_explains_every_option(printed):
    text = " ".join(printed("run", "--help").split()).replace("| ", "|")  # long choices are wrapped
    for name, option in OPTIONS.items():
        assert re.search(re.escape(f"--{name} {option.kind.placeholder}".strip()) + r" [\w'-]+[ ;,]", text)
    assert "--batch_size N Samples per forward pass and device; 32 for --workload. Default: the recipe's (256)." in text


def test_the_overview_fits_a_screen_and_names_every_command(printed):
    text = printed()
    assert text == printed("--help") == printed("help")
    assert len(text.splitlines()) <= 24
    assert re.findall(r"^  (\w+) ", text, re.MULTILINE) == list(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_its_own_examples_and_its_common_options_first(name, printed):
    whole, brief = printed(name, "--help"), printed(name, "-h")
    assert whole == printed("help", name)
    assert whole.startswith(brief.rpartition("\n\n")[0])
    assert len(re.findall(rf"^  python -m ignite_bench {name}\b", brief, re.MULTILINE)) in (2, 3)
    flags = re.findall(r"^  --(\w+)", whole, re.MULTILINE)
    assert len(flags) == len(set(flags))


@pytest.mark.parametrize(
    ("name", "has", "lacks"),
    [("compare", "by", "lr"), ("doctor", "deep", "lr"), ("fp32", "lr", "precision"), ("tune", "budget", "trace")],
)
def test_a_command_lists_only_options_that_have_an_effect_on_it(name, has, lacks, printed):
    flags = re.findall(r"^  --(\w+)", printed(name, "--help"), re.MULTILINE)
    assert has in flags
    assert lacks not in flags
