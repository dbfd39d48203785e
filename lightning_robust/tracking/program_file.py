"""Reading a `torch.export` file without running code from it.

`torch.export.load` trusts its file. It unpickles, loads compiled libraries, evaluates sizes and
guards as Python, and calls any function that a node names. So it gets a new archive, which holds
only what was checked here: tensors, and a graph of tensor operations with plain names.
"""

import ast
import io
import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

# The archive's members, in each layout that torch has used since 2.6.
_RAW = re.compile(
    r"archive_format|archive_version|byteorder|version|\.data/(version|serialization_id)"
    r"|data/weights/weight_\d+|data/constants/tensor_\d+"
)
_JSON = re.compile(
    r"models/model\.json|serialized_exported_program\.json"
    r"|data/(weights|constants)/model_(weights|constants)_config\.json"
)
_TENSORS = re.compile(
    r"data/(weights|constants|sample_inputs)/model\.pt"
    r"|serialized_(state_dict|constants|example_inputs)\.pt"
)

_OPERATION = re.compile(
    r"torch\.ops\.(aten|prims|quantized|torchvision)\.(?!from_file\.|save\.)\w+\.\w+"
    r"|torch\.ops\.higher_order\."
    r"(cond|map_impl|scan|while_loop|wrap_with_autocast|wrap_with_set_grad_enabled)"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|eq|ne|lt|le|gt|ge|and_|or_)"
    r"|torch\.sym_(not|int|float|ite|max|min)"
)
_NAME = re.compile(r"[\w.+-]*")
_SIZE_FUNCTION = re.compile(
    "Symbol|Integer|Rational|Float|Add|Mul|Pow|Max|Min|Mod|PythonMod|FloorDiv|And|Or|Not"
    "|Equality|Unequality|(Strict)?(Less|Greater)Than|true|false"
)
_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict")


def load_program(path: Path) -> torch.export.ExportedProgram:
    """The program in a file, which is refused if it holds anything that could run as Python."""
    checked = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(checked, "w") as target:
        for name in dict.fromkeys(source.namelist()):
            # Torch's newer layouts put everything in one folder.
            target.writestr(name, _checked_member(name.split("/", 1)[-1], source.read(name)))
    checked.seek(0)
    return torch.export.load(checked)


def _checked_member(name: str, content: bytes) -> bytes:
    if _JSON.fullmatch(name):
        return json.dumps(_checked_value("", json.loads(content), in_node=False)).encode()
    if _TENSORS.fullmatch(name):
        _check_tensors(name, content)
    elif not _RAW.fullmatch(name):
        _refuse(f"the file {name}")
    return content


def _check_tensors(name: str, content: bytes) -> None:
    if not content:
        return
    try:
        loaded = torch.load(io.BytesIO(content), weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        _refuse(f"pickled objects in {name}")
    if "inputs" not in name:
        return
    # Guards are written from the example's keys and texts.
    match loaded:
        case ((Tensor(), list(weights)), dict(keywords)) if not keywords:
            if all(isinstance(weight, Tensor) for weight in weights):
                return
    _refuse("inputs that are not tensors")


def _checked_value(key: str, value: Any, in_node: bool) -> Any:
    """A part of the graph's JSON, without the notes and guards that running it does not need."""
    if key in ("metadata", "guards_code"):
        return type(value)()
    if key == "use_pickle" and value:
        _refuse("a pickled constant")
    if isinstance(value, dict):
        for name in value:
            _check_text("", name)
        in_node = in_node or key == "nodes"
        return {name: _checked_value(name, part, in_node) for name, part in value.items()}
    if isinstance(value, list):
        return [_checked_value(key, part, in_node) for part in value]
    # An operation's own text, such as einsum's equation, is only ever its argument.
    is_argument = in_node and key in ("as_string", "as_strings")
    if isinstance(value, str) and not is_argument:
        _check_text(key, value)
    return value


def _check_text(key: str, text: str) -> None:
    if key in ("target", "as_operator"):
        is_plain = bool(_OPERATION.fullmatch(text))
    elif key == "expr_str":
        is_plain = all(map(_is_arithmetic, ast.walk(ast.parse(text, mode="eval"))))
    elif key in ("in_spec", "out_spec"):
        is_plain = _is_plain_container(json.loads(text)[1])
    else:
        is_plain = bool(_NAME.fullmatch(text))
    if not is_plain:
        _refuse(repr(text[:80]))


def _is_arithmetic(node: ast.AST) -> bool:
    """Whether this may be part of a size that depends on the data, as SymPy writes it."""
    if isinstance(node, ast.Name):
        return bool(_SIZE_FUNCTION.fullmatch(node.id))
    if isinstance(node, ast.Constant):  # SymPy evaluates text too.
        return not isinstance(node.value, str) or bool(re.fullmatch(r"[a-z]*[\d.]+", node.value))
    return isinstance(
        node, ast.Expression | ast.Call | ast.keyword | ast.UnaryOp | ast.USub | ast.Load
    )


def _is_plain_container(spec: dict[str, Any]) -> bool:
    is_plain = spec["type"] in _CONTAINERS and spec["context"] in (None, "null", "[]")
    return is_plain and all(map(_is_plain_container, spec["children_spec"]))


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"the exported program holds {what}, which could run code, and is never loaded. "
        "load_run(run_id, net=...) opens the run's weights."
    )
