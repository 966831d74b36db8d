"""Runs the notebooks and stores them with their outputs: python docs/run_notebooks.py [NAME...]"""

import base64
import io
import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def with_a_palette(png: str) -> str:
    """A chart has few colours, so this takes it to a fraction of its size."""
    Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB").quantize(128).save(small := io.BytesIO(), "png")
    return base64.b64encode(small.getvalue()).decode()


if __name__ == "__main__":
    os.environ["IGNITE_BENCH_HOST"] = ""
    for path in [NOTEBOOKS / f"{name}.ipynb" for name in sys.argv[1:]] or sorted(NOTEBOOKS.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        with tempfile.TemporaryDirectory() as scratch:
            NotebookClient(notebook, timeout=1800, record_timing=False, store_widget_state=False).execute(cwd=scratch)
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):  # progress goes to standard error
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for data in (output.data for output in cell.outputs if "image/png" in output.get("data", {})):
                data["image/png"] = with_a_palette(data["image/png"])
        nbformat.write(notebook, path)
