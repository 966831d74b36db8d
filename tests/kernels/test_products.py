import pytest
import torch

from ignite_bench.kernels import products
from ignite_bench.machine import devices


@pytest.fixture(autouse=True)
def rerouted(monkeypatch):
    monkeypatch.setattr(products, "REROUTES", True)
    monkeypatch.setattr(products, "SHORTEST_SIDE", 2)


def layouts(*shape):
    """Dense or with gaps, by rows or by columns."""
    *stack, rows, columns = shape
    by_rows, by_columns = torch.randn(*stack, rows, 3, columns), torch.randn(*stack, columns, 3, rows)
    gapped = [by_rows.select(-2, 1), by_columns.select(-2, 1).mT]
    return [*gapped, gapped[0].contiguous(), gapped[1].mT.contiguous().mT]


@pytest.mark.parametrize("stack", [(), (3,)])
def test_a_product_is_the_same_in_every_layout(stack):
    torch.manual_seed(0)
    for left in layouts(*stack, 5, 7):
        for right in layouts(*stack, 7, 4):
            exact = (left.double() @ right.double()).float()
            torch.testing.assert_close(products.product(left, right), exact)
            for total in layouts(*stack, 5, 4):
                expected = total + exact
                products.add_product(total, left, right)
                torch.testing.assert_close(total, expected)
                products.add_product(total.fill_(torch.nan), left, right, overwrite=True)
                torch.testing.assert_close(total, exact)


@pytest.mark.parametrize(
    ("favours_onednn", "family", "expected"),
    [(True, "25", False), (True, "26", True), (True, "", False), (False, "26", False)],
)
def test_zen_5_is_told_from_zen_4(favours_onednn, family, expected, monkeypatch):
    monkeypatch.setattr(devices, "favours_onednn_products", lambda: favours_onednn)
    monkeypatch.setattr(devices, "_cpu_info", {"cpu family": family}.get)
    assert devices.is_zen5_or_later() is expected
