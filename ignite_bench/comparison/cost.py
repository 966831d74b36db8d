"""Which row trains most for the money."""

from collections.abc import Sequence

from ignite_bench.common import units
from ignite_bench.comparison.intervals import Estimate, ratio
from ignite_bench.comparison.pairing import speed_ratio
from ignite_bench.comparison.rows import Row

PER_MILLION = "cost_per_million_samples"


def cheapest(rows: Sequence[Row]) -> list[str]:
    """Sentences for the verdict. With one price for all, the fastest is the cheapest, which needs no saying."""
    priced = [row for row in rows if row.side.cost(PER_MILLION) and row.side.is_dependable and not row.side.is_emulated]
    if len({run.config.get("price") for row in priced for run in row.side.timed}) < 2 or len(priced) < 2:
        return []
    if len({row.side.unit for row in priced}) > 1:
        return []
    ranked = sorted(priced, key=lambda row: row.side.cost(PER_MILLION) or 0)
    order = ", ".join(f"row {row.number} ({units.money(row.side.cost(PER_MILLION) or 0)})" for row in ranked[:10])
    best, shares = ranked[0], [(row, _share_of_cost(ranked[0], row)) for row in ranked[1:]]
    rival, share = next((pair for pair in shares if not pair[1].excludes(1)), shares[0])
    stated = f"{best.label} costs {share.format('.0%')} of what {rival.label} does"
    answer = f"The cheapest: {stated}." if share.excludes(1) else f"Cannot tell which is cheapest: {stated}."
    return [f"By cost per million {best.side.unit}: {order}.", answer]


def _share_of_cost(row: Row, other: Row) -> Estimate:
    prices = [[run.config["price"] for run in each.side.timed] for each in (row, other)]
    if any(len(set(own)) > 1 for own in prices):
        return ratio(row.side.summaries(PER_MILLION), other.side.summaries(PER_MILLION))
    return speed_ratio(other.side, row.side).estimate.times(prices[0][0] / prices[1][0])
