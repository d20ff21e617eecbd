"""A route's JSON Schema. It and all that it refers to are local files, read once as the settings load."""

import json
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from pydantic_core import core_schema

# Where relative paths start. BaseSettings has no way to hand a context to validators.
BASE_DIRECTORY: ContextVar[Path] = ContextVar("base_directory")


@dataclass(unsafe_hash=True)
class PayloadSchema:
    written: str

    def __post_init__(self) -> None:
        # Imported here, since it costs more than the rest of start-up and most configurations have no schema.
        from jsonschema import Draft202012Validator, validators

        path = Path(os.path.abspath(BASE_DIRECTORY.get(Path()) / self.written))
        root = _read(path)
        dialect = validators.validator_for(root, default=Draft202012Validator)
        registry, uri = _gather(root, path, dialect)
        self._validator = dialect({"$ref": uri}, registry=registry)

    def fault(self, document: bytes) -> str | None:
        """Names the rule that failed. It quotes only the schema: even a payload's keys may be private."""
        try:
            error = next(self._validator.iter_errors(json.loads(document, parse_float=_number)), None)
        except (ValueError, ArithmeticError, RecursionError):
            return f"has numbers too large, or nesting too deep, to check against {self.written}"
        if error is None:
            return None
        rule = "/".join(map(str, error.absolute_schema_path))
        wanted, instance = error.validator_value, error.instance
        if error.validator == "required" and isinstance(wanted, list) and isinstance(instance, dict):
            rule += f" ({', '.join(name for name in wanted if name not in instance)})"
        return f"fails {self.written} at #/{rule}"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        as_written = core_schema.plain_serializer_function_ser_schema(lambda schema: schema.written)
        return core_schema.no_info_after_validator_function(
            cls, core_schema.str_schema(), serialization=as_written
        )


def _number(text: str) -> int | Decimal:
    """Exact, since 19.99 as a float is no multiple of 0.01. JSON Schema counts 1.0 as an integer."""
    number = Decimal(text)
    return int(number) if number.adjusted() < 100 and number == number.to_integral_value() else number


def _read(path: Path) -> Any:
    try:
        schema = json.loads(path.read_bytes(), parse_float=_number)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not (isinstance(schema.get("$schema", ""), str) if isinstance(schema, dict) else type(schema) is bool):
        raise ValueError(f"{path} is not a JSON Schema")
    return schema


def _gather(root: Any, path: Path, dialect: Any) -> tuple[Any, str]:
    """Follow every $ref now, so that a broken one is a config error and not a dead letter."""
    from jsonschema import SchemaError, validators
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    specification = specification_with(dialect.META_SCHEMA["$schema"])
    registry: Any = Registry()
    pending: list[tuple[str, str, Path]] = []  # each $ref as written, as resolved, and its file
    files: dict[str, Path] = {}
    walked: set[int] = set()

    def walk(resource: Any, base: str) -> Iterator[tuple[str, str]]:
        base = urljoin(base, resource.id() or "")
        if not isinstance(resource.contents, dict) or id(resource.contents) in walked:
            return
        walked.add(id(resource.contents))
        for target in map(resource.contents.get, ("$ref", "$dynamicRef")):
            if isinstance(target, str):
                is_local = target.startswith("#")
                yield target, urldefrag(base).url + target if is_local else urljoin(base, target)
        for inner in resource.subresources():
            yield from walk(inner, base)

    def check(schema: Any, file: Path) -> None:
        own = validators.validator_for(schema, default=dialect) if isinstance(schema, dict) else dialect
        try:
            own.check_schema(schema)
        except SchemaError as error:
            raise ValueError(f"{file} is not a JSON Schema: at {error.json_path}, {error.message}") from None

    def add(schema: Any, file: Path, uri: str) -> str:
        nonlocal registry
        check(schema, file)
        resource = Resource.from_contents(schema, default_specification=specification)
        registry = registry.with_resource(uri, resource).crawl()
        pending.extend((written, target, file) for written, target in walk(resource, uri))
        identity = urljoin(uri, resource.id() or "")
        files[uri] = files[identity] = file
        return identity

    uri = add(root, path, path.as_uri())
    while pending:
        for written, target, referrer in pending:
            document = urldefrag(target).url
            if document not in registry and ":" not in urldefrag(written).url:
                file = Path(os.path.normpath(referrer.parent / unquote(urldefrag(written).url)))
                add(_read(file), file, document)
        references, pending[:] = pending[:], []
        for written, target, referrer in references:
            try:
                found = registry.resolver().lookup(target).contents
            except Unresolvable:
                raise ValueError(
                    f"{referrer} refers to {written}, which is in none of its files. "
                    "relayd fetches nothing: refer to a local copy by a relative path"
                ) from None
            # It may lie outside the keywords that were walked, as under OpenAPI's `components`.
            if id(found) not in walked:
                document = urldefrag(target).url
                check(found, file := files.get(document, referrer))
                pending.extend((*each, file) for each in walk(specification.create_resource(found), document))
    return registry, uri
