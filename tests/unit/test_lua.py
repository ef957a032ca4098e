"""The rules that keep the Lua scripts readable."""

import re
from pathlib import Path

from celery_lockable import store
from celery_lockable.store.cluster import RUN_WHILE_MOVING
from celery_lockable.store.scripts import script

LUA = Path(store.__file__).parent / "lua"
SOURCES = {path.relative_to(LUA).with_suffix("").as_posix(): path.read_text() for path in LUA.rglob("*.lua")}
INCLUDES = {name: source for name, source in SOURCES.items() if name.startswith("includes/")}
SCRIPTS = {name: source for name, source in SOURCES.items() if name not in INCLUDES}


def code_of(source):
    return re.sub(r"(?m)^ *--.*\n", "", source)


def test_an_include_only_defines_functions():
    assert INCLUDES
    for name, source in INCLUDES.items():
        outside = re.sub(r"(?m)^local function \w+\(.*\)\n(  .*\n|\n)*end$", "", code_of(source))
        assert not outside.strip(), name
        assert not re.search(r"\b(KEYS|ARGV)\b", code_of(source)), name


def test_a_script_says_what_it_returns_and_names_its_keys_and_arguments_in_its_first_paragraph():
    assert SCRIPTS
    for name, source in SCRIPTS.items():
        head, _, body = source.partition("\n\n")
        assert head.startswith("-- ") and "Returns" in head, name
        assert all(re.match(r"local [\w, ]+ = ", line) for line in code_of(head).splitlines()), name
        assert not re.search(r"\b(KEYS|ARGV)\b", code_of(body)), name


def test_a_script_defines_each_function_that_it_calls_once_and_no_other():
    """Several scripts reach one include by two paths. Redis would find a missing function only on reaching its call."""
    for name in SCRIPTS:
        text = re.sub(r"'.*?'", "''", script(name).text.decode())
        called = set(re.findall(r"(?<![.\w])(?<!function )(\w+)\(", text))
        called -= {"ipairs", "next", "pairs", "tonumber", "tostring", "type", "unpack", "function"}
        assert sorted(re.findall(r"local function (\w+)", text)) == sorted(called), name


def test_a_script_that_runs_while_its_slot_moves_deletes_no_key():
    for name in RUN_WHILE_MOVING:
        assert not re.search(rb"DEL'|UNLINK|POP'", script(name).text)
