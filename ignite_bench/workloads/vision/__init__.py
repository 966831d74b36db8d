"""Image classification: the built-in recipes, with their models, datasets and pipelines."""
