"""Find out from the model which keys exist at a key path."""

from collections.abc import Iterator
from typing import Annotated, Any, ForwardRef, get_args, get_origin

from pydantic import BaseModel

from relayd.settings.model import Settings
from relayd.settings.values import Derived
from relayd.settings.yaml_file import KeyPath


def forms(annotation: Any) -> Iterator[Any]:
    """The plain types that an annotation allows."""
    origin = get_origin(annotation)
    if isinstance(annotation, ForwardRef):
        yield Derived  # the only model that contains itself
    elif origin is Annotated:
        yield from forms(get_args(annotation)[0])
    elif origin in (None, list, dict):
        yield annotation
    else:
        for argument in get_args(annotation):
            yield from forms(argument)


def keys_of(form: Any) -> dict[str, Any]:
    if isinstance(form, type) and issubclass(form, BaseModel):
        return {field.alias or name: field.annotation for name, field in form.model_fields.items()}
    return {}


def forms_at(path: KeyPath) -> list[Any]:
    found: list[Any] = [Settings]
    for step in path:
        container = list if isinstance(step, int) else dict
        inner = [get_args(form)[-1] for form in found if get_origin(form) is container]
        inner += [keys[step] for keys in map(keys_of, found) if isinstance(step, str) and step in keys]
        found = [form for annotation in inner for form in forms(annotation)]
    return found


def keys_at(path: KeyPath) -> list[str]:
    return [key for form in forms_at(path) for key in keys_of(form)]


def format_path(path: KeyPath) -> str:
    steps = (f"[{s}]" if isinstance(s, int) else f".{s if s.isprintable() else ascii(s)}" for s in path)
    return "".join(steps).removeprefix(".")
