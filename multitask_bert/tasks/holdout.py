"""Draw the dev split of the tasks that have no dev file."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from datasets import Example
from multitask_bert.tasks.examples import DATA_SEED, FileExamples
from multitask_bert.tasks.groups import RowGroups
from multitask_bert.tasks.overlap import get_overlap_key, get_row_key

DEV_FRACTION = 0.1  # the default `dev_fraction`
MAX_EXCESS_FRACTION = 0.25  # the most that holding out one large group of texts may add to that

Stratum = tuple[str, str | None]  # a task's name, and one of its classes or None


def list_keys(example: Example, groups_by_text: bool) -> Sequence[str]:
    """Return each text of a pair if `groups_by_text`, or else one key for all texts."""
    texts = get_overlap_key(example)
    return texts if groups_by_text and len(texts) == 2 and not example.group else [" ".join(texts)]


def hash_texts(texts: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]


def match_saved_examples(examples: Sequence[Example], path: Path) -> np.ndarray:
    """Return which `examples` are in `path`, a run's dev/TASK.jsonl.

    Among examples with equal texts, those with a saved id come first. An ONNX export's file has
    each example's `hash` in place of its `texts`.
    """
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    saved_keys = [row.get("hash") or tuple(row["texts"]) for row in rows]
    saved_ids = {(row.get("id"), key) for row, key in zip(rows, saved_keys, strict=True)}
    counts = Counter(saved_keys)
    is_hashed = any("hash" in row for row in rows)
    keys = [hash_texts(example.texts) if is_hashed else example.texts for example in examples]
    candidates = [index for index, key in enumerate(keys) if key in counts]
    candidates.sort(key=lambda index: (examples[index].id, keys[index]) not in saved_ids)
    is_saved = np.zeros(len(examples), bool)
    for index in candidates:
        is_saved[index] = counts[keys[index]] > 0
        counts[keys[index]] -= 1
    return is_saved


def draw_dev_masks(
    tasks: Mapping[str, FileExamples],
    dev_fractions: Mapping[str, float] | None = None,
    row_groups: RowGroups | None = None,
) -> dict[str, np.ndarray]:
    """Hold out each task's dev fraction, by class. Return which examples those are, by task.

    Examples that share a source row or one of `row_groups` are on one side, whichever their task.
    So are those without a group that share a text. If shared texts connect nearly all pairs of a
    task, only its equal pairs are grouped.
    """
    fractions = dict.fromkeys(tasks, DEV_FRACTION) | dict(dev_fractions or {})
    strata: list[Stratum] = [
        (name, example.label if isinstance(example.label, str) else None)
        for name, files in tasks.items()
        for examples in files.values()
        for example in examples
    ]
    boundaries = np.cumsum([sum(map(len, files.values())) for files in tasks.values()])[:-1]
    dense_tasks: set[str] = set()
    while True:
        groups = assign_groups(tasks, dense_tasks, row_groups or RowGroups())
        is_dev = select_dev_groups(groups, strata, fractions)
        masks = dict(zip(tasks, np.split(is_dev, boundaries), strict=True))
        unbalanced_tasks = {
            name
            for name, mask in masks.items()
            if not fractions[name] / 2 <= mask.mean() <= fractions[name] + MAX_EXCESS_FRACTION
        }
        if unbalanced_tasks <= dense_tasks:
            return masks
        dense_tasks |= unbalanced_tasks


def assign_groups(
    tasks: Mapping[str, FileExamples], dense_tasks: Container[str], row_groups: RowGroups
) -> np.ndarray:
    """Return each example's group, as the smallest hash of the group's keys.

    Groups are drawn in that order, so the draw does not depend on the order of rows or tasks.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    task_counts = Counter(file for files in tasks.values() for file in files)
    first_example_by_row: dict[str, int] = {}
    keys_by_group: dict[str, Sequence[str]] = {}
    row_edges = []
    key_hashes = bytearray()
    key_counts: list[int] = []
    for name, files in tasks.items():
        for file, examples in files.items():
            for example in examples:
                index = len(key_counts)
                keys: Sequence[str] = row_groups.get_keys(file, example)
                if not keys:
                    keys = list_keys(example, name not in dense_tasks)
                    if example.group:  # it may contain a path, so its first example represents it
                        keys = keys_by_group.setdefault(example.group, keys)
                key_counts.append(len(keys))
                for key in keys:
                    data = key.encode(errors="surrogatepass")
                    key_hashes += hashlib.blake2b(data, digest_size=8).digest()
                if task_counts[file] > 1 and example.line:
                    row_key = get_row_key(file, example)
                    row_edges.append((index, first_example_by_row.setdefault(row_key, index)))
    example_count = len(key_counts)
    hashes, key_indices = np.unique(np.frombuffer(key_hashes, "<i8"), return_inverse=True)
    # The graph's nodes are the examples, and then the distinct keys.
    key_edges = np.stack([np.arange(example_count).repeat(key_counts), example_count + key_indices])
    edges = np.concatenate([key_edges, np.array(row_edges, int).reshape(-1, 2).T], axis=1)
    node_count = example_count + len(hashes)
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (node_count, node_count))
    _, components = connected_components(graph, directed=False)
    _, first_key_indices = np.unique(components[example_count:], return_index=True)
    return hashes[first_key_indices][components[:example_count]]


def select_dev_groups(
    groups: np.ndarray, strata: Sequence[Stratum], fractions: Mapping[str, float]
) -> np.ndarray:
    """Return a mask of whole groups that has about its task's fraction of each stratum."""
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    is_dev = np.zeros(len(groups), bool)
    train_counts = Counter(strata)
    task_names = [name for name, _ in strata]

    def iterate_train_groups(group_indices: np.ndarray) -> Iterator[list[int]]:
        for start, size in zip(starts[group_indices], sizes[group_indices], strict=True):
            if not is_dev[order[start]]:
                yield order[start : start + size].tolist()

    def hold_out(indices: list[int]) -> None:
        is_dev[indices] = True
        train_counts.subtract(strata[index] for index in indices)

    def leaves_every_class(indices: list[int]) -> bool:
        counts = Counter(strata[index] for index in indices)
        return all(count < train_counts[stratum] for stratum, count in counts.items())

    # First fill each class. Classes that are too rare for that then fill the task's total.
    class_sizes = {
        stratum: fractions[stratum[0]] * count for stratum, count in train_counts.items()
    }
    task_sizes = {
        name: math.ceil(round(fractions[name] * count, 6))
        for name, count in Counter(task_names).items()
    }
    stages: list[tuple[Sequence[Hashable], dict[Any, Any]]]
    stages = [(strata, class_sizes), (task_names, task_sizes)]
    for keys, deficits in stages:
        for index in np.flatnonzero(is_dev).tolist():
            deficits[keys[index]] -= 1
        unfilled_keys = {key for key, deficit in deficits.items() if deficit > 0.5}
        for indices in iterate_train_groups(np.arange(len(starts))):
            if not unfilled_keys:
                break
            counts = Counter(keys[index] for index in indices)
            # The decrease in the sum of the squared deficits.
            gain = sum(count * (2 * deficits[key] - count) for key, count in counts.items())
            if gain > 0 and leaves_every_class(indices):
                hold_out(indices)
                for key, count in counts.items():
                    deficits[key] -= count
                    if deficits[key] <= 0.5:
                        unfilled_keys.discard(key)

    # A task with only a few groups holds out its smallest one.
    for name in sorted(set(task_names) - {task_names[index] for index in np.flatnonzero(is_dev)}):
        example_count = task_names.count(name)
        candidates = [
            indices
            for indices in iterate_train_groups(np.argsort(sizes, kind="stable"))
            if 0 < sum(task_names[index] == name for index in indices) < example_count
        ]
        if candidates and not any(task_names[index] == name for index in np.flatnonzero(is_dev)):
            hold_out(next(filter(leaves_every_class, candidates), candidates[0]))
    return is_dev


def draw_format_1_dev_mask(files: FileExamples) -> np.ndarray:
    """Return the examples that a format 1 run held out from one task. It did not store them."""
    indices_by_group = defaultdict(list)
    examples = [example for examples in files.values() for example in examples]
    for index, example in enumerate(examples):
        indices_by_group[example.group or example.texts[0].casefold()].append(index)
    groups = list(indices_by_group.values())
    is_dev = np.zeros(len(examples), bool)
    dev_count = 0
    for group_index in np.random.default_rng(DATA_SEED).permutation(len(groups))[:-1]:
        if dev_count < DEV_FRACTION * len(examples):
            is_dev[groups[group_index]] = True
            dev_count += len(groups[group_index])
    return is_dev
