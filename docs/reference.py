"""Writes config.md and config.schema.json from the config's own classes. Run it with `make docs`."""

import inspect
import json
import re
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import flexbert.training.trainer  # noqa: F401  (so that every built-in entry is registered)
from flexbert import registry
from flexbert.config.model import FlexBertConfig
from flexbert.config.plugins import keys_of_entry
from flexbert.config.prepare import PrepareConfig
from flexbert.config.run import RunConfig
from flexbert.config.section import Section
from flexbert.tasks.supervised import SupervisedTask

INTRODUCTION = """\
# Config reference

A config is a YAML file with upstream's keys. `make docs` writes this page from the code.

- `key=value` after the file's name overrides a key, as in `optimizer.lr=1e-4`.
- `${key}` repeats another key's value, and `extends: other.yaml` starts from another file.
- A file with `stages: [a.yaml, b.yaml]` is a [recipe](recipes.md) of several runs.
- An unknown key is an error that suggests the nearest known one.
- A duration is in tokens (`3_000tok`), steps (`100ba`), documents (`500sp`), epochs (`2ep`) or a share of the run
  (`0.1dur`). The unit is required, with [a few exceptions](checks.md#keys) for upstream's configs.
- Paths start from the current folder.
- For completion in an editor, point its YAML support at [config.schema.json](config.schema.json).
"""
_TYPE_NAMES = {int: "integer", float: "number", bool: "boolean", str: "text", dict: "mapping", tuple: "pair"}


def sections_in(annotation):
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]


def type_of(annotation):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return type_of(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (Union, UnionType):
        return " or ".join(type_of(argument) for argument in arguments if argument is not NoneType)
    if origin is None and sections_in(annotation):
        return "section"
    return _TYPE_NAMES.get(origin or annotation) or (origin or annotation).__name__.lower()


def default_of(field):
    if field.is_required():
        return "required"
    if field.default_factory or field.default is None:
        return ""
    return f"`{str(field.default).lower() if isinstance(field.default, bool) else field.default}`"


def inner_sections(key, field):
    return [FlexBertConfig] if key == "model_config" else sections_in(field.annotation)


def pages(section, path, title, titles, summary="", meanings=None):
    """The table of a section, then those of the sections within it. `titles` says under which key each is shown."""
    fields = {field.alias or name: field for name, field in section.model_fields.items()}
    lines, is_new = [f"## {title}", *["", summary] * bool(summary)], set()
    lines += ["", "| Key | Value | Default | Meaning |", "| --- | --- | --- | --- |"] * bool(fields)
    for key, field in fields.items():
        meaning = " ".join((field.description or "" if meanings is None else meanings[key]).split())
        if inner := [each for each in inner_sections(key, field) if each.model_fields]:
            is_new.add(key if inner[0] not in titles else None)
            anchor = titles.setdefault(inner[0], f"{path}{key}").replace(".", "")
            meaning = f"{meaning} [Its keys](#{anchor}).".strip()
        lines.append(f"| `{key}` | {type_of(field.annotation)} | {default_of(field)} | {meaning} |")
    if section.no_effect:
        lines += ["", f"Accepted, with no effect: {', '.join(f'`{key}`' for key in sorted(section.no_effect))}."]
    yield "\n".join(lines) + "\n"
    for key, field in fields.items():
        for inner in inner_sections(key, field):
            if key in is_new and titles.get(inner) == f"{path}{key}":
                yield from pages(inner, f"{path}{key}.", f"`{path}{key}`", titles)


def entries():
    """Each built-in task, callback and logger: the path of its keys, its name, its class and its keys."""
    for kind in ("task", "callback", "logger"):
        for name, entry in sorted(registry.BUILT_IN[kind].items()):
            path = (
                f"{kind}s.{name}." if kind != "task" else "task." if issubclass(entry, SupervisedTask) else "objective."
            )
            yield path, name, entry, keys_of_entry(kind, name)


def entry_pages(titles):
    """An entry's summary and the meaning of its keys come from its docstring."""
    for path, name, entry, keys in entries():
        summary, _, arguments = inspect.getdoc(entry).partition("Args:")
        meanings = dict(re.findall(r"^    (\w+): (.*(?:\n        .*)*)", arguments, re.M))
        title = {"task.": f"task.kind: {name}", "objective.": f"objective.name: {name}"}.get(path, path[:-1])
        yield from pages(keys, path, f"`{title}`", titles, summary.strip(), meanings)


def markdown():
    titles = {}
    top = list(pages(RunConfig, "", "Top level", titles))
    prepare = pages(PrepareConfig, "", "The config of `flexbert prepare`", {})
    return "\n".join([INTRODUCTION, *top, *entry_pages(titles), *prepare])


def schema():
    """For completion. It is lenient, because a file may use `${...}`, `extends` and variables of its own."""
    whole, model = RunConfig.model_json_schema(), FlexBertConfig.model_json_schema()
    whole["$defs"] |= model.pop("$defs")
    whole["$defs"]["ModelSection"]["properties"]["model_config"] = model
    for section in [whole, model, *whole["$defs"].values()]:
        section.pop("required", None)
        section.pop("additionalProperties", None)
        for key in section.get("properties", {}).values():
            forms = key.pop("anyOf", None) or [
                {name: key.pop(name) for name in ("type", "enum", "$ref") if name in key}
            ]
            key["anyOf"] = [*forms, {"$ref": "#/$defs/Unresolved"}]
            key.pop("title", None)
    # Text that becomes a value later: ${key}, 1e-4, 3_000tok, 500gb.
    whole["$defs"]["Unresolved"] = {"type": ["string", "null"], "pattern": r"\$\{|^[\d.]"}
    return json.dumps(whole, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(markdown())
    Path(__file__).with_name("config.schema.json").write_text(schema())
