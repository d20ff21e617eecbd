"""The two small grammars of a mapping: fields, and text with `{field}` placeholders."""

import re
from typing import TypeAlias

FieldPath: TypeAlias = tuple[str, ...]  # a column, then steps into its JSON

_QUOTED = r'"(?:[^"]|"")*"'
_BARE = r'[^\s."{},]+(?: +[^\s."{},]+)*'
_STEP = re.compile(f"{_QUOTED}|{_BARE}")
_FIELD = re.compile(rf"(?:{_STEP.pattern})(?:\.(?:{_STEP.pattern}))*")
_PIECE = re.compile(rf'\{{\{{|\}}\}}|\{{((?:{_QUOTED}|[^"{{}}])*)\}}|[^{{}}]+|.')


def parse_field(text: str) -> FieldPath:
    text = text.strip()
    if "->" in re.sub(_QUOTED, "", text) or text.startswith("$.") or not _FIELD.fullmatch(text):
        raise ValueError(
            f"{text!r} is not a field. Write a column's name, or a dotted path such as payload.order.id; "
            "put odd names in double quotes"
        )
    steps = tuple(s[1:-1].replace('""', '"') if s[0] == '"' else s for s in _STEP.findall(text))
    if any(re.search(r"\[\d+\]$", step) for step in _STEP.findall(text)):
        raise ValueError(f"{text!r} is not a field. Write an array's element as a step: items.0.sku")
    return steps


def parse_template(text: str) -> tuple[str | FieldPath, ...]:
    parts: list[str | FieldPath] = []
    for piece in _PIECE.finditer(text):
        if piece[1] is not None:
            parts.append(parse_field(piece[1]))
        elif piece[0] in ("{", "}"):
            raise ValueError(
                f"has an unmatched {piece[0]!r}. Write a field as {{field}}, and double a literal brace"
            )
        else:
            parts.append(piece[0][0] if piece[0] in ("{{", "}}") else piece[0])
    return tuple(parts)


def is_template(text: str) -> bool:
    """Whether a setting that takes a field or a template holds the template."""
    return "{" in re.sub(_QUOTED, "", text)


def spell_field(*path: str) -> str:
    return ".".join(s if re.fullmatch(r"[\w-]+", s) else '"' + s.replace('"', '""') + '"' for s in path)


def spell_constant(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
