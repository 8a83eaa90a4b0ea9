"""Build hooks: read the dependencies from requirements.txt, and make the wheel one package.

A top-level `datasets` would collide with Hugging Face's. So the wheel contains the top-level
modules inside `multitask_bert`, with the imports that name them rewritten.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

MANIFEST_SOURCE = (Path(__file__).parent / "multitask_bert/runs/manifest.py").read_text("utf-8")
# Importing the package would need torch, so its list of top-level modules is read as text.
TOP_LEVEL_MODULES = re.findall(
    r'"(\w+)"', MANIFEST_SOURCE.partition("TOP_LEVEL_MODULES = [")[2].partition("]")[0]
)
MODULE_PATTERN = "|".join(TOP_LEVEL_MODULES)
FROM_IMPORT_PATTERN = re.compile(rf"^(\s*)from ({MODULE_PATTERN}) import", re.MULTILINE)
IMPORT_PATTERN = re.compile(rf"^(\s*)import ({MODULE_PATTERN})\b", re.MULTILINE)


class RequirementsHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["dependencies"] = Path(self.root, "requirements.txt").read_text().split()


class SinglePackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        root = Path(self.root)
        package = root / "multitask_bert"
        # An attribute, so that the directory exists until the wheel is written.
        self.staging_directory = tempfile.TemporaryDirectory()
        sources = [root / f"{name}.py" for name in TOP_LEVEL_MODULES]
        sources += [*package.rglob("*.py"), *package.rglob("*.jinja")]
        for source in sources:
            relative_path = source.relative_to(root if source.parent == root else package)
            target = Path(self.staging_directory.name, relative_path)
            target.parent.mkdir(parents=True, exist_ok=True)
            text = source.read_text("utf-8")
            if source.suffix == ".py":
                text = FROM_IMPORT_PATTERN.sub(r"\1from multitask_bert.\2 import", text)
                text = IMPORT_PATTERN.sub(r"\1from multitask_bert import \2", text)
            target.write_text(text, "utf-8")
        build_data["force_include"][self.staging_directory.name] = "multitask_bert"
        if (sample_directory := root / "data" / "sample").is_dir():  # not in `submit`'s archive
            build_data["force_include"][str(sample_directory)] = "multitask_bert/sample"
