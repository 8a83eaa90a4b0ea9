"""Run directories: their files, manifest, format migration, model loading and score summary."""
