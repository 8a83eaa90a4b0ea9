"""Checks a setting or a task-file key against its type annotation, with pydantic."""

from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from multitask_bert.errors import UserError, format_suggestion

BOUND_HINTS = {
    "greater_than_equal": "give at least {ge}",
    "greater_than": "give more than {gt}",
    "less_than": "give less than {lt}",
}


@cache
def get_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def get_choices(annotation: Any) -> tuple[str, ...]:
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def validate_value(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as `annotation` converts it, or raise a UserError that names both.

    A `description` in the annotation's `Field` says what is expected, in place of pydantic's text.
    """
    adapter = get_adapter(annotation)
    try:
        return adapter.validate_python(value)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
    if choices := get_choices(annotation):
        hint = format_suggestion(str(value), map(str, choices))
    elif description := adapter.json_schema().get("description"):
        hint = f"it must be {description}"
    elif error["type"] in BOUND_HINTS:
        hint = BOUND_HINTS[error["type"]].format(**error["ctx"])
    else:
        hint = error["msg"].replace("Input should", "it must")
    raise UserError(f"{name} cannot be {value!r:.80}; {hint}")
