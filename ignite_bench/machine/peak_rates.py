"""Published peak rates for dense matrix products, by the exact name that PyTorch gives a GPU.

They are from stas00/ml-engineering at 744d01e1 and Lightning's throughput table, not from the vendors' own sheets.
A card that is missing gets a measured rate. That is so on purpose for a MIG slice, for the MI250X, of which PyTorch
sees each half as a device, and for GeForce cards, on whose half-precision rate the two sources disagree.
"""

from typing import NamedTuple


class Card(NamedTuple):
    """In TFLOP/s; None where the card lacks that type."""

    name: str
    fp32: float
    tf32: float | None
    fp16: float
    bf16: float | None


_V100 = Card("V100 SXM", 15.7, None, 125, None)
_A100 = Card("A100", 19.5, 156, 312, 312)

CARDS = {
    **{f"Tesla V100-SXM2-{memory}GB": _V100 for memory in (16, 32)},
    "Tesla T4": Card("T4", 8.1, None, 65, None),
    "NVIDIA L4": Card("L4", 30.3, 60, 121, 121),
    **{f"NVIDIA A100{form}": _A100 for form in ("-SXM4-40GB", "-SXM4-80GB", "-PCIE-40GB", " 80GB PCIe")},
    "NVIDIA L40S": Card("L40S", 91.6, 183, 362, 362),
    "NVIDIA H100 PCIe": Card("H100 PCIe", 51, 378, 756, 756),
    "NVIDIA H100 80GB HBM3": Card("H100 SXM", 67, 494.5, 989, 989),
    "NVIDIA H200": Card("H200 SXM", 67, 494.5, 989, 989),
    "NVIDIA B200": Card("B200", 80, 1125, 2250, 2250),
    "AMD Instinct MI300X": Card("MI300X", 163.4, 653.7, 1300, 1300),
}


def published_peak(device_name: str, number_type: str) -> tuple[float, str] | None:
    """FLOP/s and the card's short name. `number_type` is one of Card's four."""
    card = CARDS.get(device_name)
    teraflops = getattr(card, number_type, None)
    return (teraflops * 1e12, card.name) if card and teraflops else None
