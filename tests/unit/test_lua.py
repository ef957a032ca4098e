"""The rules that keep the Lua scripts readable."""

import re
from pathlib import Path

import celery_lockable
from celery_lockable.store.cluster import RUN_WHILE_MOVING
from celery_lockable.store.scripts import script, sources

INCLUDES = {name: source for (kind, name), source in sources().items() if kind == "library"}
SCRIPTS = {name: source for (kind, name), source in sources().items() if kind == "script"}
BUILT_IN = {"function", "ipairs", "next", "pairs", "pcall", "select", "tonumber", "tostring", "type", "unpack"}


def code_of(source):
    return re.sub(r"(?m)^ *--.*\n", "", source)


def without_strings(name):
    return re.sub(r"'.*?'|--.*", "''", script(name).text.decode())


def test_each_name_has_one_text_and_each_text_a_name():
    texts = [path.read_text() for path in Path(celery_lockable.__file__).parent.rglob("*.lua")]
    assert all(text.startswith(("--script ", "--library ")) for text in texts)
    assert sum(len(re.findall(r"(?m)^--(script|library) ", text)) for text in texts) == len(sources())


def test_an_include_only_defines_functions_and_variables():
    """A script pays nothing for the parts that it does not use, and no write hides in its list of includes."""
    assert INCLUDES
    for name, source in INCLUDES.items():
        outside = re.sub(r"(?m)^(local )?function [\w.]+\(.*\)\n(  .*\n|\n)*end$", "", code_of(source))
        assert all(re.match(r"local \w|  |$", line) for line in outside.splitlines()), name
        assert "redis." not in outside, name


def test_only_the_include_that_all_the_schedulers_scripts_share_reads_keys_or_arguments():
    readers = [name for name, source in INCLUDES.items() if re.search(r"\b(KEYS|ARGV)\b", code_of(source))]
    assert readers == ["scheduler_records"]


def test_a_script_says_what_it_returns_and_names_its_keys_and_arguments_in_its_first_paragraph():
    assert SCRIPTS
    for name, source in SCRIPTS.items():
        head, _, body = source.partition("\n\n")
        assert head.startswith("-- ") and "Returns" in head, name
        assert all(re.match(r"local [\w, ]+ = ", line) for line in code_of(head).splitlines()), name
        assert not re.search(r"\b(KEYS|ARGV)\b", code_of(body)), name


def test_a_script_defines_each_function_once_and_before_it_calls_it():
    """Several scripts reach one include by two paths. Redis would find a missing function only on reaching its call."""
    for name in SCRIPTS:
        defined = set(BUILT_IN)
        for is_definition, function in re.findall(r"(local function )?(?<![.\w])(\w+)\(", without_strings(name)):
            assert (function in defined) != bool(is_definition), (name, function)
            defined.add(function)


def test_a_script_is_sent_without_the_functions_that_it_never_names():
    for name in SCRIPTS:
        text = script(name).text.decode()
        for function in re.findall(r"local function (\w+)", text):
            assert len(re.findall(rf"\b{function}\b", text)) > 1, (name, function)


def test_a_script_that_runs_while_its_slot_moves_deletes_no_key():
    for name in RUN_WHILE_MOVING:
        assert not re.search(rb"DEL'|UNLINK|POP'", script(name).text)
