"""Each option, precision and recipe, declared once. Nothing here imports torch."""
