"""The `download` command."""

import hashlib
import logging
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from multitask_bert.cli.arguments import build_parser
from multitask_bert.course_model import CourseModel
from multitask_bert.errors import UserError
from multitask_bert.files import write_atomically
from multitask_bert.log import configure_logging

log = logging.getLogger(__name__)
# CS224N's Spring 2024 handout, at a fixed commit, and the git blob id of each file.
SOURCE = (
    "https://raw.githubusercontent.com/amahankali10/CS224N-Spring2024-DFP-Student-Handout/"
    "3f64c60c8a0e40a9fe581235b08f4607ff187077/data"
)
BLOB_IDS = {
    "ids-sst-train.csv": "9cb7333cb1dae49c2bd2a4b56a24882a6e8704b5",
    "ids-sst-dev.csv": "3171aa629a340809d2db4a50df8f6e5ec9420ab0",
    "ids-sst-test-student.csv": "bbd2313758825f86e24416d6aad64cd93370cf7a",
    "quora-train.csv": "1f2e73b884113e629e2786001fb9cc8ae4a696c1",
    "quora-dev.csv": "97f9430a53b7f5544f857ff27a236c40bb42b5c7",
    "quora-test-student.csv": "a1b1e5ba3ef282ba1e9b169c509eb80dbbc68666",
    "sts-train.csv": "12b17760e7795fee35aeeabc290d5651de02622a",
    "sts-dev.csv": "9392860e584717976b8d817cc40c9e6ceeec27e0",
    "sts-test-student.csv": "25f0cf8fafdd1f82b9e2bb460c708af34341ce60",
}


def compute_blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def download_file(name: str, directory: Path) -> None:
    url = f"{SOURCE}/{name}"
    try:
        with urlopen(url, timeout=60) as response:
            content = response.read()
    except (OSError, HTTPException) as error:
        raise UserError(
            f"cannot download {url} ({error}); check the network and try again"
        ) from None
    if (blob_id := compute_blob_id(content)) != BLOB_IDS[name]:
        raise UserError(
            f"{name} has checksum {blob_id}, expected {BLOB_IDS[name]}, and was not saved; try again"
        )
    with write_atomically(directory / name) as temporary_path:
        temporary_path.write_bytes(content)
    log.info(f"{directory / name}: downloaded, {len(content) / 1e6:.1f} MB")


def download_missing_files(directory: Path) -> None:
    """Download the missing files, except those of a task that has a file from another source.

    Each course year splits Quora differently, so one year's train set has another's dev pairs.
    """
    existing_names = {name for name in BLOB_IDS if (directory / name).is_file()}
    mismatched_names = sorted(
        name
        for name in existing_names
        if compute_blob_id((directory / name).read_bytes()) != BLOB_IDS[name]
    )
    conflicts = []
    for name in BLOB_IDS:
        task_prefix = name.split("-")[0]
        conflicting_names = [
            other for other in mismatched_names if other.split("-")[0] == task_prefix
        ]
        if name in mismatched_names:
            log.info(f"{directory / name}: kept, not the 2024 file")
        elif name in existing_names:
            log.info(f"{directory / name}: kept")
        elif conflicting_names:
            conflicts.append((name, conflicting_names[0]))
        else:
            download_file(name, directory)
    if conflicts:
        name, conflicting_name = conflicts[0]
        raise UserError(
            f"{name} was not downloaded: {directory / conflicting_name} is from another split, "
            "and the two could share examples; move that file, or use another --data_dir"
        )


def main(arguments: Sequence[str], _model_class: type[CourseModel]) -> None:
    """Download the course's SST, Quora and STS files. No existing file is replaced."""
    parser = build_parser(main)
    parser.add_argument(
        "--data_dir", type=Path, default="data", metavar="DIR", help="(default: data)"
    )
    with configure_logging():
        download_missing_files(parser.parse_strictly(arguments).data_dir)
