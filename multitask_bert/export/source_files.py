"""The files of a source archive: the project's code, and the user's scripts with their imports.

Files are selected by an allowlist, so data sets, weights and environments are never candidates.
"""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from multitask_bert.errors import UserError

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
SCRIPT_NAME = "multitask_classifier.py"
PROJECT_FILES = ("requirements.txt", "pyproject.toml", "setup.sh", "README.md", "LICENSE")
SECRET_PATTERN = re.compile(
    rb"""
    -----BEGIN[ A-Z]*PRIVATE[ ]KEY
    | \b(hf_[A-Za-z0-9]{30} | gh[pousr]_\w{30} | github_pat_\w{30} | wandb_v1_\w{30})
    | \b(sk-[\w-]{32} | AKIA[A-Z0-9]{16} | AIza[\w-]{35})
    | ://[\w.%-]+:[\w.%-]+@                                        # a password in a URL
    | (?i:(key|token|secret)["'\]\s]*[=:,]\s*["'](?=[a-z_-]*\d)[\w+/-]{32,}=*["'])
    | (?i:password["'\]\s]*[=:]\s*["'][^"'\s]{6,}["'])
    """,
    re.VERBOSE,
)


def is_source_file(path: Path) -> bool:
    """Reject hidden files, and links to a file of another type."""
    return path.is_file() and not path.name.startswith(".") and path.resolve().suffix == path.suffix


def find_user_scripts(definitions: Iterable[type], scripts: Iterable[str]) -> dict[Path, Path]:
    """Return the files of `scripts`, the running script and `definitions`, with their import roots."""
    roots = {Path(script): Path(script).parent for script in scripts}
    for module_name in ["__main__", *(definition.__module__ for definition in definitions)]:
        path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "").resolve()
        depth = module_name.count(".") + (path.name == "__init__.py")
        if path.is_file():
            roots[path] = path.parents[depth]
    return {
        path: root
        for path, root in roots.items()
        if path.suffix == ".py"
        and is_source_file(path)
        and not path.is_relative_to(PACKAGE_DIRECTORY)
        and not {"site-packages", "dist-packages"} & set(path.parts)
    }


def iterate_imports(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each import's relative level and dotted name, also within functions."""
    try:
        nodes: list[ast.AST] = [ast.parse(path.read_bytes())]
    except (SyntaxError, ValueError):  # such a file cannot import anything
        return
    for node in nodes:  # which grows; unlike `ast.walk`, this skips expressions
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)
        elif not isinstance(node, ast.expr):
            nodes += ast.iter_child_nodes(node)


def follow_imports(paths: Iterable[Path], root: Path) -> list[Path]:
    """Return `paths`, and every module under `root` that they import directly or indirectly."""
    found_paths = list(paths)
    visited_stems = set()
    for path in found_paths:  # which grows
        for level, name in iterate_imports(path):
            stem = path.parents[min(level, len(path.parents)) - 1] if level else root
            for part in name.strip(".").split("."):
                stem /= part
                if stem not in visited_stems and stem.is_relative_to(root):
                    visited_stems.add(stem)
                    candidates = {stem / "__init__.py", stem.with_suffix(".py")} - set(found_paths)
                    found_paths += filter(is_source_file, candidates)
    return found_paths


def read_source_files(user_scripts: dict[Path, Path]) -> dict[str, bytes]:
    """Return the contents of the archive's source files, by name."""
    project_root = PACKAGE_DIRECTORY.parent
    is_wheel = (PACKAGE_DIRECTORY / SCRIPT_NAME).exists()  # which has the top-level modules inside
    project_paths = [*PACKAGE_DIRECTORY.rglob("*.py"), *PACKAGE_DIRECTORY.rglob("*.jinja")]
    if not is_wheel:
        project_paths += project_root.glob("*.py")
        project_paths += [script for script in user_scripts if script.is_relative_to(project_root)]
        project_paths = follow_imports(filter(is_source_file, project_paths), project_root)
        project_paths += map(project_root.joinpath, PROJECT_FILES)
    paths = {
        path.relative_to(project_root).as_posix(): path
        for path in filter(is_source_file, project_paths)
    }
    for script, root in user_scripts.items():
        if root == project_root:
            continue
        for path in follow_imports([script], root):
            is_in_project = not is_wheel and path.is_relative_to(project_root)
            name = path.relative_to(project_root if is_in_project else root).as_posix()
            if paths.setdefault(name, path).read_bytes() != path.read_bytes():
                raise UserError(
                    f"{paths[name]} and {path} would both be archived as {name}; rename one, or "
                    f"run `submit` with {script}"
                )
    files = {name: path.read_bytes() for name, path in sorted(paths.items())}
    if is_wheel:
        files.setdefault(SCRIPT_NAME, (PACKAGE_DIRECTORY / "__main__.py").read_bytes())
        requirements = metadata.requires("multitask-bert") or []
        lines = [f"{line}\n" for line in requirements if "extra ==" not in line]
        files["requirements.txt"] = "".join(lines).encode()
    return files


def reject_secrets(files: dict[str, bytes]) -> None:
    for name, content in files.items():
        if match := SECRET_PATTERN.search(content):
            line_number = content.count(b"\n", 0, match.start()) + 1
            raise UserError(
                f"{name}, line {line_number} seems to hold a key or a password, which the archive "
                "would publish; read it from an environment variable"
            )
