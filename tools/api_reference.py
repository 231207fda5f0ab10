"""Writes docs/api.md from the comments in Norma's public headers.

A header starts with a `//` comment that introduces it. Each public declaration has a `///` comment above it or a
`///<` comment after it. An overload may share the comment of the one before it, and destructors, copies and moves need
none, and neither do the using-declarations of `norma::ops`.
Comments are Markdown, so code goes in backticks.
"""

import argparse
import itertools
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from clang.cindex import AccessSpecifier, Cursor, CursorKind, Diagnostic, TranslationUnit

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/api.md"
INCLUDE_FOLDERS = [ROOT / part / "include" for part in ("core", "layers", "distributed")]
INTERNAL_HEADERS = {"handle.hpp"}
INTERNAL_NAMESPACES = {"backend", "detail"}
TYPES = {CursorKind.CLASS_DECL, CursorKind.STRUCT_DECL, CursorKind.CLASS_TEMPLATE, CursorKind.ENUM_DECL}
NAMES = TYPES | {
    CursorKind.CONCEPT_DECL,
    CursorKind.CONSTRUCTOR,
    CursorKind.CONVERSION_FUNCTION,
    CursorKind.CXX_METHOD,
    CursorKind.ENUM_CONSTANT_DECL,
    CursorKind.FIELD_DECL,
    CursorKind.FUNCTION_DECL,
    CursorKind.FUNCTION_TEMPLATE,
    CursorKind.TYPE_ALIAS_DECL,
    CursorKind.TYPE_ALIAS_TEMPLATE_DECL,
    CursorKind.VAR_DECL,
}
FUNCTIONS = {CursorKind.FUNCTION_DECL, CursorKind.FUNCTION_TEMPLATE}
CODE_WIDTH = 100

PREFACE = """\
<!-- tools/api_reference.py writes this page from the headers. Edit their comments, and run `./dev format`. -->

# API reference

This page lists every public name, header by header. All names are in the namespace `norma`, and `<norma/norma.hpp>`
includes nearly all of them. Destructors and the members that copy or move an object are left out. If you are new to
Norma, start with [the guide](guide/basics.md).
"""


@dataclass
class Entry:
    """One comment, with the declarations that it describes."""

    name: str
    place: str
    declarations: list[str]
    comment: str
    members: list["Entry"]


@dataclass
class Header:
    name: str
    path: Path
    introduction: str
    entries: list[Entry]
    functions: list[str]  # the free functions that it declares in `norma` itself
    aliases: list[str]  # the names that its using-declarations bring into `norma::ops`


def parse(paths: list[Path]) -> Cursor:
    # The libclang wheel lacks the headers that come with a compiler, such as stddef.h.
    builtin = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    unit = TranslationUnit.from_source(
        "all.cpp",
        ["-std=c++20", "-isystem", builtin, *(f"-I{folder}" for folder in INCLUDE_FOLDERS)],
        unsaved_files=[("all.cpp", "".join(f'#include "{path}"\n' for path in paths))],
        options=TranslationUnit.PARSE_SKIP_FUNCTION_BODIES,
    )
    if errors := [str(found) for found in unit.diagnostics if found.severity >= Diagnostic.Error]:
        sys.exit("\n".join(errors))
    return unit.cursor


def is_listed(cursor: Cursor) -> bool:
    if cursor.kind not in NAMES or cursor.access_specifier == AccessSpecifier.PRIVATE:
        return False
    if cursor.kind in TYPES:  # This leaves out forward declarations and `extern template`.
        return bool(cursor.is_definition()) and cursor.get_num_template_arguments() < 0
    return not (
        cursor.is_copy_constructor()
        or cursor.is_move_constructor()
        or cursor.is_copy_assignment_operator_method()
        or cursor.is_move_assignment_operator_method()
    )


def without_markers(comment: str) -> str:
    return re.sub(r"^ *//+<? ?", "", comment, flags=re.MULTILINE).strip()


def declaration_of(cursor: Cursor) -> str:
    """The declaration as the header spells it, on one line, without its body, comments and attributes."""
    bodies = [child for child in cursor.get_children() if child.kind == CursorKind.COMPOUND_STMT]
    end = bodies[0].extent.start if bodies else cursor.extent.end
    text = Path(cursor.location.file.name).read_bytes()[cursor.extent.start.offset : end.offset].decode()
    # libclang ends the extent of a defaulted constructor one letter early.
    text = " ".join(re.sub(r"//.*|\[\[nodiscard\]\]|NORMA_API|= default?$", "", text).split())
    if cursor.kind in TYPES:
        text = text.partition(" {")[0]
    elif cursor.kind == CursorKind.CONSTRUCTOR:
        text = re.sub(r"\) : .*", ")", text)
    return f"protected: {text}" if cursor.access_specifier == AccessSpecifier.PROTECTED else text


def entries_of(cursors: Iterator[Cursor], prefix: str = "") -> list[Entry]:
    entries: list[Entry] = []
    for _, group in itertools.groupby(filter(is_listed, cursors), lambda cursor: cursor.extent.start.offset):
        *_, cursor = group  # In `Tensor weight, bias;`, the last name's extent is the whole declaration.
        name = prefix + cursor.spelling
        comment = without_markers(cursor.raw_comment or "")
        if not comment and entries and entries[-1].name == name:
            entries[-1].declarations.append(declaration_of(cursor))
            continue
        place = f"{Path(cursor.location.file.name).relative_to(ROOT)}:{cursor.location.line}"
        members = entries_of(cursor.get_children(), f"{name}::") if cursor.kind in TYPES else []
        entries.append(Entry(name, place, [declaration_of(cursor)], comment, members))
    return entries


def entries_in_namespace(namespace: Cursor, prefix: str = "") -> list[Entry]:
    entries: list[Entry] = []
    for nested, children in itertools.groupby(namespace.get_children(), lambda c: c.kind == CursorKind.NAMESPACE):
        if not nested:
            entries += entries_of(children, prefix)
            continue
        for child in children:
            if child.spelling not in INTERNAL_NAMESPACES:
                entries += entries_in_namespace(child, f"{prefix}{child.spelling}::")
    return entries


def names_in(namespace: Cursor, kinds: set[CursorKind]) -> list[str]:
    return list(dict.fromkeys(child.spelling for child in namespace.get_children() if child.kind in kinds))


def read_headers() -> list[Header]:
    headers = {}
    for folder in INCLUDE_FOLDERS:
        for path in sorted(folder.rglob("*.hpp")):
            lines = itertools.takewhile(lambda line: line.startswith("//"), path.read_text("utf-8").splitlines())
            headers[path] = Header(str(path.relative_to(folder)), path, without_markers("\n".join(lines)), [], [], [])
    for cursor in parse(list(headers)).get_children():
        if cursor.kind == CursorKind.NAMESPACE and cursor.spelling == "norma":
            header = headers[Path(cursor.location.file.name)]
            header.entries += entries_in_namespace(cursor)
            header.functions += names_in(cursor, FUNCTIONS)
            for child in cursor.get_children():
                if child.kind == CursorKind.NAMESPACE and child.spelling == "ops":
                    header.aliases += names_in(child, {CursorKind.USING_DECLARATION})
    return [header for header in headers.values() if header.path.name not in INTERNAL_HEADERS]


def uncommented(entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        if not entry.comment:
            yield f"{entry.place}: {entry.name} has no /// comment"
        yield from uncommented(entry.members)


def missing_from_ops(headers: list[Header]) -> Iterator[str]:
    """The aliases list the functions that `norma` may have, since another could clash with a program's own."""
    aliases = {name for header in headers for name in header.aliases}
    for header in headers:
        for name in header.functions:
            if name not in aliases:
                yield f"{header.path.relative_to(ROOT)}: {name} is a new free function, so it belongs in norma::ops"


def prose(comment: str) -> str:
    """Turns the path of a page of the manual into a link."""
    return re.sub(r"\bdocs/([\w/-]+\.md)", r"[\1](\1)", comment)


def code(declaration: str) -> str:
    """Gives a template's head a line of its own, and breaks a long line between parameters."""
    lines = []
    if head := re.match(r"template <(?:[^<>]|<[^<>]*>)*> ", declaration):
        lines.append(head[0].strip())
        declaration = declaration[head.end() :]
    unbreakable = re.sub(r"(?<!,) ", "\0", declaration)
    lines += textwrap.wrap(
        unbreakable, CODE_WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(lines).replace("\0", " ")


def member_list(members: list[Entry]) -> str:
    items = []
    for member in members:
        declarations = "".join(f"`{declaration}`<br>\n" for declaration in member.declarations)
        text = f"{declarations}{prose(member.comment)}\n{member_list(member.members)}"
        items.append("- " + textwrap.indent(text, "  ").strip())
    return "\n".join(items)


def blocks_of(header: Header) -> Iterator[str]:
    yield f"## `<{header.name}>`"
    yield prose(header.introduction)
    if header.aliases:
        yield textwrap.fill(", ".join(f"`ops::{name}`" for name in header.aliases), 120)
    for name, entries in itertools.groupby(header.entries, lambda entry: entry.name):
        yield f"### `{name}`"
        for entry in entries:
            yield "\n".join(["```c++", *map(code, entry.declarations), "```"])
            yield prose(entry.comment)
            if entry.members:
                yield member_list(entry.members)


def contents_row(header: Header) -> str:
    anchor = re.sub(r"\W", "", header.name)
    summary = " ".join(header.introduction.partition("\n\n")[0].split())
    names = dict.fromkeys(entry.name for entry in header.entries if not entry.name.startswith("operator"))
    return f"| [`<{header.name}>`](#{anchor}) | {summary} | {', '.join(f'`{name}`' for name in names)} |"


def render(headers: list[Header]) -> str:
    contents = "\n".join(["| Header | Subject | Names |", "|---|---|---|", *map(contents_row, headers)])
    blocks = [block for header in headers for block in blocks_of(header)]
    return "\n\n".join([PREFACE.strip(), contents, *blocks]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="write nothing; fail on a stale page or a missing comment")
    check = parser.parse_args().check

    headers = read_headers()
    page = render(headers)
    problems = list(missing_from_ops(headers))
    for header in headers:
        if not header.introduction:
            problems.append(f"{header.path.relative_to(ROOT)}:1: the header does not start with a // comment")
        problems += uncommented(header.entries)
    if not check:
        PAGE.write_text(page, "utf-8")
    elif not PAGE.exists() or PAGE.read_text("utf-8") != page:
        problems.append("docs/api.md does not match the headers; `./dev format` rewrites it")
    for problem in problems:
        print(problem, file=sys.stderr)
    if check and problems:
        sys.exit(1)


if __name__ == "__main__":
    main()
