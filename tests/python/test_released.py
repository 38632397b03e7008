"""What was written against a release must still work. tests/released/ records its surface."""

import builtins
import inspect
import pkgutil
import re
import subprocess
from importlib.metadata import entry_points

import pytest

import sparsesync
from helpers import ROOT, make_weights, run

RELEASED = ROOT / "tests/released"


def lines_in(name):
    lines = (RELEASED / name).read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


def positional(signature):
    parameters = signature.parameters.values()
    return [one.name for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("line", lines_in("python.txt"), ids=lambda line: line.partition("(")[0])
def test_a_python_name_takes_the_calls_that_it_did(line):
    path, _, parameters = line.removesuffix(")").partition("(")
    module, name = path.split(":")
    assert name.partition(".")[0] in pkgutil.resolve_name(module).__all__
    value = pkgutil.resolve_name(path)
    if not parameters:
        assert not inspect.isfunction(value)
        return
    old, new = inspect.signature(eval(f"lambda {parameters}: None")), inspect.signature(value)
    kept = [one.replace(annotation=one.empty) for one in new.parameters.values()]
    # No result depends on the number of threads, so its default is free to follow the machine.
    kept = [one.replace(default=1) if one.name == "threads" else one for one in kept]
    assert [one for one in kept if one.name in old.parameters] == list(old.parameters.values())
    assert positional(new)[: len(positional(old))] == positional(old)
    new.bind(**{one.name: None for one in old.parameters.values() if is_required(one)})


def is_required(parameter):
    is_many = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_many


def test_errors_are_caught_as_they_were():
    for kind in ("Conflict", "Corrupt", "Mismatch", "NotFound", "Store", "Timeout", "Unsupported"):
        assert issubclass(getattr(sparsesync, f"{kind}Error"), sparsesync.Error)
    assert issubclass(sparsesync.TimeoutError, builtins.TimeoutError)


def test_results_have_the_fields_that_they_had(store):
    report = sparsesync.Publisher(store).publish(make_weights())
    assert {"changed_share", "ratio_to_dense", *vars(report)} <= report.as_dict().keys()
    update = sparsesync.Subscriber(store, make_weights(1)).sync()
    for name in ("version", "digest", "metadata", "changed_tensors", "bytes", "undoable"):
        assert hasattr(update, name)


def test_the_entry_points_have_their_names():
    for group in ("console_scripts", "vllm.general_plugins"):
        assert callable(entry_points(group=group)["sparsesync"].load())


def test_the_ray_actor_has_the_name_that_released_clients_unpickle():
    assert inspect.isclass(pkgutil.resolve_name("sparsesync._ray:_Catalogue"))


def surface_of(verb):
    """Its operands in order, and each flag with its choices. A flag that takes a value has '='."""
    text = run(*verb.split(), "--help")
    operands = re.search(r"^Usage: .*\[OPTIONS\](.*)", text, re.MULTILINE)[1].split()
    flags, required = set(), set()
    for names, value, rest in re.findall(r"^  (-\S+)(?: (\S+))?(.*(?:\n {4,}.*)*)", text, re.M):
        choices = value.split("|") if "|" in value else [""]
        flags |= {f"{n}={choice}" if value else n for n in names.split(",") for choice in choices}
        required |= {names.split(",")[-1]} if "(required)" in rest else set()
    return operands, flags, required


@pytest.mark.parametrize("line", lines_in("command.txt"), ids=lambda line: line.partition(" |")[0])
def test_a_verb_takes_the_words_that_it_did(line):
    verb, old_operands, old_flags, old_required = (part.split() for part in line.split("|"))
    operands, flags, required = surface_of(" ".join(verb[1:]))
    assert operands == old_operands
    assert flags >= set(old_flags)
    assert required <= set(old_required)


def test_code_that_uses_all_of_the_released_headers_compiles():
    words = ["c++", "-std=c++20", "-pedantic-errors", "-fsyntax-only", f"-I{ROOT}/include"]
    done = subprocess.run([*words, RELEASED / "headers.cc"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
