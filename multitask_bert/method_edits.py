"""Which methods of a model class differ from those of the unedited script."""

import ast
import hashlib
import inspect
import textwrap
from functools import cache
from types import CodeType
from typing import Any

# The script inherits these from CourseModel, so any other definition is an edit.
HELPER_METHODS = (
    *("get_default_head", "get_token_type_ids", "join_pair", "has_own_pooling"),
    *("extract_head_features", "get_label_variance"),
)
EMBEDDING_METHODS = ("forward", "get_token_type_ids", "join_pair")  # frozen default heads skip them
SHARED_METHODS = (
    *("__init__", "embed_texts", "get_default_head", "has_own_pooling", "extract_head_features"),
    *EMBEDDING_METHODS,
)
PREDICT_METHODS = {
    "sst": "predict_sentiment",
    "para": "predict_paraphrase",
    "sts": "predict_similarity",
}
OUTPUT_METHODS = (*SHARED_METHODS, *PREDICT_METHODS.values())
LOSS_METHODS = {
    "sst": "compute_sentiment_loss",
    "para": "compute_paraphrase_loss",
    "sts": "compute_similarity_loss",
}
# `hash_code` of each method of the unedited script. tests/test_course_model.py checks these.
UNEDITED_HASHES = {
    "__init__": "6e96e2825f06",
    "forward": "9137f0664d28",
    "embed_texts": "990c266f7d2a",
    "predict_sentiment": "5f2819f6c839",
    "predict_paraphrase": "7b87d4259e30",
    "predict_similarity": "1309ec37e690",
    "compute_sentiment_loss": "9643f41f6111",
    "compute_paraphrase_loss": "e7b786138eaa",
    "compute_similarity_loss": "84585b84aa56",
}


@cache
def hash_code(code: CodeType) -> str:
    """Hash a function's source, without its comments, docstring and formatting."""
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
        if ast.get_docstring(function):
            function.body = function.body[1:]
        source = ast.unparse(function)
    except (OSError, SyntaxError, TypeError):  # no source file, or a lambda within a statement
        constants = [c for c in code.co_consts if not isinstance(c, CodeType)]
        source = repr((code.co_code, code.co_names, constants))
    return hashlib.sha256(source.encode()).hexdigest()[:12]


def find_edited_methods(model_class: type) -> dict[str, str]:
    """Return the hash of each method that differs from the unedited script's."""
    edited = {}
    for name in (*UNEDITED_HASHES, *HELPER_METHODS):
        code = getattr(getattr(model_class, name, None), "__code__", None)
        if code and code.co_qualname == f"CourseModel.{name}":
            continue
        code_hash = hash_code(code) if code else "unknown"
        if code_hash != UNEDITED_HASHES.get(name):
            edited[name] = code_hash
    return edited


def get_loss_methods(task: str) -> list[str]:
    """Return the methods that a course task's loss consists of."""
    return [LOSS_METHODS[task], *(["get_label_variance"] if task == "sts" else [])]
