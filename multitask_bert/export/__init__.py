"""Export a run as a model that loads without this package."""
