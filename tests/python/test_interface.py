"""The public interface is what ../interface.txt records.

Lines may be added, and a struct with `struct_size` or a Python signature may grow at its end. No
other released line may change. To bring the record up to date, run this file as a script.
"""

import inspect
import os
import pathlib
import re
import subprocess
import sys
import tempfile

import pytest
from pycparser import c_ast, c_generator, c_parser

import tensorferry as ferry

ROOT = pathlib.Path(__file__).parents[2]
RECORD = ROOT / "tests/interface.txt"
CONSTRUCTED = ("Layout", "CompressionState", "safe_open", "Reader", "Writer")
HEADERS = "#include <tensorferry/ferry.h>\n#include <tensorferry/reduce.h>\n"
STANDARD_TYPES = "bool size_t int64_t uint32_t uint64_t"


def output_of(*command, text=None):
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def preprocess(*flags):
    with tempfile.TemporaryDirectory() as stubs:  # the parser cannot read the system's headers
        for name in ("stdbool.h", "stddef.h", "stdint.h"):
            pathlib.Path(stubs, name).touch()
        flags += ("-D__attribute__(x)=", "-nostdinc", f"-I{stubs}", f"-I{ROOT}/include")
        return output_of("cc", "-E", "-P", *flags, "-", text=HEADERS)


def nodes_of(node):
    yield node
    for child in node:
        yield from nodes_of(child)


def type_of(declaration):
    for node in nodes_of(declaration):
        if isinstance(node, c_ast.TypeDecl):
            node.declname = None
    text = c_generator.CGenerator().visit(declaration.type)
    return re.sub(r" (?=[,)])", "", text)


def describe_headers():
    """Lines with the types of functions and fields, and the numbers that the compiler gives."""
    typedefs = "".join(f"typedef int {name};" for name in STANDARD_TYPES.split())
    lines = []
    for top in c_parser.CParser().parse(typedefs + preprocess()).ext[len(STANDARD_TYPES.split()) :]:
        inner = top.type.type if isinstance(top.type, c_ast.TypeDecl) else top.type
        if isinstance(inner, c_ast.Enum):
            lines += [(f"enum {e.name} = %zu", e.name) for e in inner.values.enumerators]
        elif isinstance(inner, c_ast.Struct) and inner.decls:
            struct = f"struct {inner.name}"
            lines.append((f"{struct}: %zu bytes", f"sizeof({struct})"))
            for field in inner.decls:
                line = f"field {inner.name}.{field.name}: {type_of(field)} at %zu"
                lines.append((line, f"offsetof({struct}, {field.name})"))
        else:
            kind = "typedef" if isinstance(top, c_ast.Typedef) else "function"
            lines.append((f"{kind} {top.name}: {type_of(top)}", "0"))
    calls = "".join(f'printf("{line}\\n", (size_t){number});\n' for line, number in lines)
    with tempfile.TemporaryDirectory() as folder:
        program = f"#include <stdio.h>\n{HEADERS}int main(void) {{ {calls} }}"
        output_of("cc", "-w", f"-I{ROOT}/include", "-xc", "-", "-o", f"{folder}/a", text=program)
        described = output_of(f"{folder}/a").splitlines()
    macros = re.findall(r"#define (FERRY_(?!VERSION)\w+) (.*)", preprocess("-dM"))
    return described + sorted(f"macro {name}: {value}".strip() for name, value in macros)


def describe_library(path):
    soname = re.search(r"SONAME +(\S+)", output_of("objdump", "-p", path))[1]
    table = [line.split() for line in output_of("nm", "-D", "--defined-only", path).splitlines()]
    return sorted(f"symbol {soname} {name}" for _, kind, name in table if kind != "A")


def describe_python(prefix, thing, names):
    for name in names:
        member = inspect.getattr_static(thing, name, None) or getattr(thing, name)
        if inspect.isclass(member):
            yield f"python {prefix}.{name}: class"
            own = [n for n in vars(member) if n == "__init__" or not n.startswith("_")]
            yield from describe_python(f"{prefix}.{name}", member, sorted(own))
        elif inspect.isfunction(member):
            given = inspect.signature(member).parameters.values()
            bare = inspect.Signature([p.replace(annotation=p.empty) for p in given])
            if name != "__init__" or prefix.endswith(CONSTRUCTED):
                yield f"python {prefix}.{name}{bare}"
        else:
            yield f"python {prefix}.{name}"


def describe_package():
    modules = (ferry, ferry.numpy, ferry.torch, ferry.torch.dcp)
    return [line for m in modules for line in describe_python(m.__name__, m, m.__all__)]


def recorded(*kinds):
    return [line for line in RECORD.read_text().splitlines() if line.startswith(kinds)]


@pytest.mark.skipif(sys.maxsize < 2**32, reason="the record is of 64-bit machines")
def test_the_headers():
    assert describe_headers() == recorded("enum", "struct", "field", "typedef", "function", "macro")


@pytest.mark.parametrize("name", ["libtensorferry.so", "libtensorferry_mpi.so"])
def test_the_exported_symbols(name):
    path = pathlib.Path(os.environ.get("FERRY_BUILD", "."), name)
    if not path.exists():
        pytest.skip(f"FERRY_BUILD has no {name}")
    assert describe_library(path) == recorded(f"symbol {name}.")


def test_each_function_is_exported():
    declared = [line.split()[1].rstrip(":") for line in recorded("function")]
    assert sorted(declared) == sorted(re.split("[ @]", line)[2] for line in recorded("symbol"))


def test_each_sized_struct_states_its_first_size_and_is_tested_at_it():
    record = RECORD.read_text()
    sized = set(re.findall(r"^field (\w+)\.struct_size:", record, re.MULTILINE))
    table = (ROOT / "src/base/options.h").read_text()
    first_sizes = dict(re.findall(r"FERRY_FIRST_SIZE\((\w+)\) = (\d+)", table))
    suite = (ROOT / "tests/suites/struct_sizes.c").read_text()
    assert set(first_sizes) == sized
    assert set(re.findall(r"(?:OLD|DEFAULTS)\((ferry_\w+)", suite)) == sized
    for name, size in first_sizes.items():
        is_whole = f"struct {name}: {size} bytes" in record
        assert is_whole or re.search(rf"^field {name}\..* at {size}$", record, re.MULTILINE), name


def test_the_package():
    assert describe_package() == recorded("python")


if __name__ == "__main__":
    libraries = sorted(pathlib.Path(os.environ["FERRY_BUILD"]).glob("libtensorferry*.so"))
    symbols = [line for path in libraries for line in describe_library(path)]
    RECORD.write_text("\n".join([*describe_headers(), *symbols, *describe_package(), ""]))
