"""Inspects the schema's pydantic classes for their keys, types and defaults."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo


def fields_of(section: type[BaseModel]) -> dict[str, FieldInfo]:
    """Return a section's fields by the names that a recipe uses for them."""
    return {field.alias or name: field for name, field in section.model_fields.items()}


def options(annotation: Any) -> list[Any]:
    """Return the members of a union type without their constraints. Any other type gives a list of one."""
    if isinstance(annotation, TypeAliasType):
        return options(annotation.__value__)
    if get_origin(annotation) is Annotated:
        return options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for member in get_args(annotation) for option in options(member)]
    return [annotation]


def sections(annotation: Any) -> list[type[BaseModel]]:
    """Return the section classes among the members of a type."""
    return [option for option in options(annotation) if isinstance(option, type) and issubclass(option, BaseModel)]


def item_type(annotation: Any, container: type) -> Any:
    """Return the type of the items if the annotation admits a `container` (list or dict), and otherwise None."""
    return next((get_args(option)[-1] for option in options(annotation) if get_origin(option) is container), None)


def walk(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every dotted key with its field, sections included. A name that the user chooses appears as `<name>`."""
    for name, field in fields_of(section).items():
        yield prefix + name, field
        children = sections(field.annotation) + sections(item_type(field.annotation, list))
        for child in dict.fromkeys(children):
            yield from walk(child, f"{prefix}{name}.")
        for child in sections(item_type(field.annotation, dict)):
            yield from walk(child, f"{prefix}{name}.<name>.")


def defaults_of(section: type[BaseModel]) -> dict[str, Any]:
    """Return the default of each key that has one, as nested dicts."""
    tree = {}
    for name, field in fields_of(section).items():
        if not field.is_required():
            value = field.get_default(call_default_factory=True)
            tree[name] = value.model_dump(mode="json", by_alias=True) if isinstance(value, BaseModel) else value
        elif children := sections(field.annotation):
            tree[name] = defaults_of(children[0])
    return tree
