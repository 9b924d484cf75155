"""Write the frontend's types from the msgspec schema, or with --check, fail if they are out of date."""

import argparse
import importlib
import json
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import inspect as types

from ddp_buckets_plugin import schema
from ddp_buckets_plugin.schema.communication import CAUSE_NAMES
from ddp_buckets_plugin.schema.figures import STRATEGY_NAMES, Figures
from ddp_buckets_plugin.schema.history import HISTORY_PARTS
from ddp_buckets_plugin.server.wording import FLAG_WORDS

ROOT = Path(__file__).resolve().parents[1]
TARGET = ROOT / "frontend" / "src" / "report.ts"
HEADER = (
    "// Generated from ddp_buckets_plugin/schema and docs/glossary.md by scripts/typescript_types.py. Do not edit.\n"
)
SCALARS = {
    types.BoolType: "boolean",
    types.IntType: "number",
    types.FloatType: "number",
    types.StrType: "string",
    types.NoneType: "null",
}


def schema_structs() -> Iterator[type[msgspec.Struct]]:
    for listed in pkgutil.iter_modules(schema.__path__, f"{schema.__name__}."):
        for value in vars(importlib.import_module(listed.name)).values():
            if (
                isinstance(value, type)
                and issubclass(value, msgspec.Struct)
                and value.__module__ == listed.name
                and value is not Figures
            ):
                yield value


def typescript_of(node: types.Type, interfaces: dict[str, str]) -> str:
    """Name a type in TypeScript, adding each struct that it mentions to ``interfaces``."""
    match node:
        case types.StructType():
            declare(node, interfaces)
            return node.cls.__name__
        case types.UnionType():
            return " | ".join(dict.fromkeys(typescript_of(member, interfaces) for member in node.types))
        case types.LiteralType():
            return " | ".join(json.dumps(value) for value in node.values)
        case types.VarTupleType() | types.ListType():
            item = typescript_of(node.item_type, interfaces)
            return f"({item})[]" if " | " in item else f"{item}[]"
        case types.TupleType():
            return "[" + ", ".join(typescript_of(item, interfaces) for item in node.item_types) + "]"
        case types.DictType():
            return f"Partial<Record<string, {typescript_of(node.value_type, interfaces)}>>"
    return SCALARS[type(node)]


def declare(struct: types.StructType, interfaces: dict[str, str]) -> None:
    name = struct.cls.__name__
    if name in interfaces:
        return
    interfaces[name] = ""  # Claimed before its fields are visited, in case one leads back here.
    omits_defaults = struct.cls.__struct_config__.omit_defaults
    fields = "".join(
        f"  {field.encode_name}{'?' if omits_defaults and not field.required else ''}: "
        f"{typescript_of(field.type, interfaces)};\n"
        for field in struct.fields
    )
    interfaces[name] = f"export interface {name} {{\n{fields}}}\n"


def read_glossary() -> dict[str, str]:
    rows = re.findall(
        r"^\| (.+?) \| (.+) \|$", (ROOT / "docs" / "glossary.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    return {term.lower(): meaning for term, meaning in rows[1:]}


def generate() -> str:
    interfaces: dict[str, str] = {}
    for struct in schema_structs():
        typescript_of(types.type_info(struct), interfaces)
    words = "".join(
        f"export const {name}: Partial<Record<string, string>> = {json.dumps(table)};\n"
        for name, table in (
            ("STRATEGY_NAMES", STRATEGY_NAMES),
            ("CAUSE_NAMES", CAUSE_NAMES),
            ("HISTORY_PARTS", HISTORY_PARTS),
            ("FLAG_WORDS", FLAG_WORDS),
            ("GLOSSARY", read_glossary()),
        )
    )
    return "\n".join([HEADER, words, *(interfaces[name] for name in sorted(interfaces))])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if the file is out of date")
    if not parser.parse_args().check:
        TARGET.write_text(generate(), encoding="utf-8", newline="\n")
    elif TARGET.read_text(encoding="utf-8") != generate():
        print(f"{TARGET} is out of date. Run: python scripts/typescript_types.py", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
