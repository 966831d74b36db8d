import pytest

from ignite_bench.common import units


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (units.duration(0.01234), "12.3 ms"),
        (units.duration(0.9999), "1.00 s"),
        (units.duration(1234.56), "1,234.6 s"),
        (units.rough_duration(3599), "1 h 0 min"),
        (units.rate(12345.6, "images"), "12,346 images/s"),
        (units.memory(3 * 2**30), "3,072 MiB"),
    ],
)
def test_quantities_read_well(text, expected):
    assert text == expected
