"""Reads the files of an earlier run format as those of the current one."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

FORMAT = 2


@dataclass(frozen=True)
class Migration:
    """What changed from one format to the next."""

    manifest_defaults: dict[str, Any]  # for keys that were added to run.json
    settings: dict[str, Any]  # the values that reproduce the earlier behavior
    encoder_modules: dict[str, str]  # renamed modules under `bert.`
    frozen_head_tensors: dict[str, str]  # renamed tensors of the built-in frozen heads
    trainer_state_keys: dict[str, str]


MIGRATIONS = {
    1: Migration(
        manifest_defaults={
            "edited_methods": {},
            "base_kinds": {},
            "directory": None,
            "copies_predictions": False,
        },
        settings={
            "task_batches": "single",
            "pair_orders": "one",
            "cuda_graphs": True,
            "dev_split": "per_task",
            "exclude_overlap": False,
            "best_per_head": False,
            "use_windows": False,
        },
        encoder_modules={
            "words": "word_embeddings",
            "positions": "position_embeddings",
            "segments": "token_type_embeddings",
            "mix": "attention_dense",
            "expand": "intermediate_dense",
            "contract": "output_dense",
            "rightward": "forward_lstm",
            "leftward": "backward_lstm",
        },
        frozen_head_tensors={
            "center": "feature_mean",
            "gain": "feature_inverse_std",
            "mix": "layer_weights",
        },
        trainer_state_keys={"sums": "metric_totals"},
    ),
}


def get_migrations(version: int) -> list[Migration]:
    return [MIGRATIONS[earlier_version] for earlier_version in range(version, FORMAT)]


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    for migration in get_migrations(manifest["format"]):
        settings = manifest["settings"] | migration.settings
        manifest = migration.manifest_defaults | manifest | {"format": FORMAT, "settings": settings}
    return manifest


def migrate_trainer_state(state: dict[str, Any], version: int) -> dict[str, Any]:
    for migration in get_migrations(version):
        state = {migration.trainer_state_keys.get(key, key): value for key, value in state.items()}
    return state


def migrate_tensor_name(name: str, version: int, stored_names: Collection[str]) -> str:
    """Return the current name of a tensor, which may have a prefix such as `m/` or `mean/`."""
    for migration in get_migrations(version):
        if match := re.fullmatch(r"((?:\w+/)?bert\.(?:embeddings|layers\.\d+)\.)(\w+)(\..+)", name):
            name = match[1] + migration.encoder_modules.get(match[2], match[2]) + match[3]
        elif match := re.fullmatch(r"(\w+/)?(heads\.[^.]+\.)(\w+)", name):
            prefix, head, tensor = match.groups(default="")
            # A user's own head may have a tensor of the same name.
            if f"{head}output.scale" in stored_names and f"{head}dense.weight" in stored_names:
                name = prefix + head + migration.frozen_head_tensors.get(tensor, tensor)
    return name
