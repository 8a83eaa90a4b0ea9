"""Running a model without gradients."""
