"""A comparison as HTML, Markdown or CSV, and in a notebook. No torch."""
