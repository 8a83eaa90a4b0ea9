"""What started a run: the command line, the script and its git commit."""

import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

GIT_TIMEOUT_SECONDS = 10


def get_provenance() -> dict[str, str | None]:
    """Return entries for run.json. Without a script of the user's, git runs in the working directory."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "").resolve()
    is_script = script.suffix == ".py"
    is_installed = script.is_relative_to(Path(sysconfig.get_path("purelib")).resolve())
    return {
        "command": shlex.join(sys.orig_argv),
        "script": str(script) if is_script else None,
        "git_commit": get_git_commit(script.parent if is_script and not is_installed else Path()),
    }


def get_git_commit(directory: Path) -> str | None:
    """Return HEAD's hash, with `-dirty` if a tracked file differs, or None outside a repository."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"]
    try:
        result = subprocess.run(
            command, cwd=directory, capture_output=True, check=True, timeout=GIT_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode().strip()
