"""How a result or a comparison shows itself in Jupyter."""

import io
from typing import Any

from ignite_bench.common.extras import import_extra
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.sources import gather
from ignite_bench.comparison.tables import figures_table
from ignite_bench.reports import html, sections
from ignite_bench.reports.charts import one_figure
from ignite_bench.results.result import RunResult


def to_html(shown: RunResult | Comparison) -> str:
    comparison = _as_comparison(shown)
    parts = [
        html.element("b", comparison.title()),
        html.table(figures_table(comparison.rows)),
        html.element("p", comparison.verdict),
        *(html.element("b", title) + html.bullets(findings) for title, findings in sections.diagnoses(comparison)),
        html.bullets([f"Warning: {warning}" for warning in comparison.warnings]),
    ]
    # These classes keep Jupyter from reading dollars in names as formulas.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def plot(shown: RunResult | Comparison) -> Any:
    comparison = _as_comparison(shown)
    figure = one_figure(comparison.rows, comparison.title())

    def as_png() -> bytes:
        figure.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()

    figure._repr_png_ = as_png  # a Figure shows itself only once pyplot has been used
    return figure


def to_frame(shown: RunResult | Comparison) -> Any:
    pandas = import_extra("pandas", "to_frame()")
    if isinstance(shown, Comparison):
        return pandas.DataFrame(shown.to_dicts()).set_index("setting")
    frame = pandas.json_normalize(shown.epochs, sep="_")
    return frame.set_axis(pandas.RangeIndex(1, len(frame) + 1, name="epoch"))


def _as_comparison(shown: RunResult | Comparison) -> Comparison:
    return shown if isinstance(shown, Comparison) else Comparison(gather([shown]))
