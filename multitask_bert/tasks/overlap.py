"""Find the examples that two splits share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

from datasets import Example
from multitask_bert.data.corpus import normalize_text


def get_overlap_key(example: Example) -> tuple[str, ...]:
    """Return the texts, without regard to letter case, whitespace or the order of a pair."""
    texts = [normalize_text(text) for text in example.texts]
    return tuple(sorted(texts) if len(texts) == 2 else texts)


def build_overlap_test(examples: Iterable[Example]) -> Callable[[Example], bool]:
    """Return a function that tests whether an example has the texts of one of `examples`."""
    keys = {get_overlap_key(example) for example in examples if example.texts}
    texts = {text for key in keys for text in key}

    def is_overlap(example: Example) -> bool:
        if not example.texts or normalize_text(example.texts[0]) not in texts:  # the fast path
            return False
        return get_overlap_key(example) in keys

    return is_overlap


def get_row_key(file: str, example: Example) -> str:
    return f"{file}\0{example.line}\0{example.id}"


def count_overlap(
    dev_examples: Mapping[str, Sequence[Example]], train_examples: Iterable[Example]
) -> dict[str, int]:
    """Count each task's `dev_examples` that are in `train_examples`, ignoring case and pair order."""
    is_overlap = build_overlap_test(chain(*dev_examples.values()))
    shared_keys = set(map(get_overlap_key, filter(is_overlap, train_examples)))
    return {
        name: sum(get_overlap_key(example) in shared_keys for example in examples)
        for name, examples in dev_examples.items()
    }
