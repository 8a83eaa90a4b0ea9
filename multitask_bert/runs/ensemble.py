"""Expands a grid's directory to the runs that form its ensemble."""

import logging
from collections.abc import Iterable
from pathlib import Path

from multitask_bert.errors import UserError
from multitask_bert.runs.directory import MANIFEST, RunDirectory

log = logging.getLogger(__name__)
MODEL_FILES = (MANIFEST, "config.json", "model.onnx")  # a directory with one of them is one model


def expand_grid_directories(names: Iterable[str | Path]) -> list[str]:
    """Replace each directory of runs with its finished runs. Other names are returned unchanged."""
    members = []
    for name in names:
        path = Path(name)
        runs = [RunDirectory(file.parent) for file in sorted(path.glob(f"*/{MANIFEST}"))]
        if not runs or any((path / file_name).exists() for file_name in MODEL_FILES):
            members.append(str(name))
            continue
        if not any(run.is_finished for run in runs):
            raise UserError(f"{name} has no finished run; finish the grid, or name one of its runs")
        for run in runs:
            if run.is_finished:
                members.append(str(run.path))
            else:
                log.warning(f"warning: {run.path} has not finished, and is not in the ensemble")
    return members
