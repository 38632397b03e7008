"""mypy trusts _core.pyi, so it must say what the bindings do.

nanobind's stubgen could write it, but would lose the arguments' names.
"""

import ast
import enum
import re

import pytest

from helpers import ROOT
from sparsesync import _core

STUB = ast.parse((ROOT / "python/sparsesync/_core.pyi").read_text())
SPELLINGS = {
    r"sparsesync\._core\.|collections\.abc\.": "",
    r"str \| os\.PathLike|pathlib\.Path": "_Path",
    "Sequence": "list",
    "Mapping": "dict",
}


def members_of(node):
    found = {}
    for member in node.body:
        match member:
            case ast.FunctionDef(name) | ast.ClassDef(name):
                found[name] = member
            case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                found[name] = member
    return found


def public(names):
    return {name for name in names if not name.startswith("_")}


def types_in(function):
    """Those of its arguments, and last that of its result."""
    arguments = [one.annotation for one in function.args.args + function.args.posonlyargs]
    return [ast.unparse(one) for one in (*arguments, function.returns) if one]


def bound_types(function):
    [(text, *_)] = function.__nb_signature__
    for pattern, spelling in SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return types_in(ast.parse(re.sub(r"^def \w*", "def f", text) + ": ...").body[0])


def agree(stated, bound):
    """The stub may know more of a Python object than C++ does."""
    return bound in (stated, "object", stated.partition("[")[0])


def assert_agrees(node, value, where):
    if isinstance(value, enum.EnumMeta):
        stated = {name: member.value.value for name, member in members_of(node).items()}
        assert stated == {member.name: member.value for member in value}, where
    elif isinstance(node, ast.ClassDef):
        bases = [base.__name__ for base in value.__bases__ if base is not object]
        assert [base.id for base in node.bases] == bases, where
        assert public(members_of(node)) == public(vars(value)), where
        for name, member in members_of(node).items():
            assert_agrees(member, vars(value)[name], f"{where}.{name}")
    else:
        is_field = isinstance(node, ast.AnnAssign)
        assert isinstance(value, property) == (is_field or bool(node.decorator_list)), where
        *arguments, result = [ast.unparse(node.annotation)] if is_field else types_in(node)
        *bound, bound_result = bound_types(getattr(value, "fget", value))
        assert len(arguments) == len(bound), where
        assert all(map(agree, arguments, bound)), where
        # nanobind does not say that a shared_ptr may be null.
        may_be_null = hasattr(_core, bound_result) and result == f"{bound_result} | None"
        assert may_be_null or agree(result, bound_result), where


def test_it_has_the_names_of_the_extension():
    assert public(members_of(STUB)) == public(vars(_core))


@pytest.mark.parametrize("name", sorted(public(members_of(STUB))))
def test_it_has_the_types_of_the_extension(name):
    assert_agrees(members_of(STUB)[name], getattr(_core, name), name)
