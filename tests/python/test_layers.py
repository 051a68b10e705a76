"""The source keeps the shape that docs/architecture.md describes."""

import graphlib
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
LAYERS = re.findall(r"^\| `src/(\w+)/`", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
FEATURES = {"prefetch", "offload", "quantize", "checkpoint"}


def sources(folder):
    found = [p for p in (ROOT / folder).rglob("*") if p.suffix in (".c", ".h", ".cu", ".cuh")]
    assert found
    return found


def includes(path):
    return set(re.findall(r'#include "(\w+/[\w/]+)\.\w+"', path.read_text()))


def included_by(folder):
    return {name for path in sources(folder) for name in includes(path)}


def folders(names):
    return {name.split("/")[0] for name in names}


def test_the_librarys_includes_point_one_way():
    assert sorted(LAYERS) == sorted(p.name for p in (ROOT / "src").iterdir() if p.is_dir())
    for index, layer in enumerate(LAYERS):
        assert folders(included_by(f"src/{layer}")) <= set(LAYERS[: index + 1]), layer


def test_no_modules_include_each_other():
    """A source file and its header count as one module, so a cycle of calls shows too."""
    graph = {}
    for path in sources("src"):
        module = str(path.relative_to(ROOT / "src").with_suffix(""))
        graph.setdefault(module, set()).update(includes(path) - {module})
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_features_stand_apart_and_see_one_header_of_the_engine():
    for feature in FEATURES:
        names = included_by(f"src/{feature}")
        assert folders(names) & FEATURES == {feature}
        assert {n for n in names if n.startswith("engine/")} <= {"engine/submit"}, feature


def test_only_the_engine_sees_inside_a_job():
    for layer in set(LAYERS) - {"engine"}:
        assert "engine/job" not in included_by(f"src/{layer}"), layer


def test_its_users_see_only_the_public_headers():
    for folder in ("include", "cli", "python", "bench", "examples"):
        assert folders(included_by(folder)).isdisjoint(LAYERS), folder


def test_each_wait_is_marked_once_and_has_a_test():
    code = "".join(p.read_text() for p in sources("src") if p.name != "wait_marks.h")
    marks = re.findall(r"FERRY_WAITS?\(\s*(\w+)", code)
    guards = re.findall(
        r"^(\w+) +(\w+)\.(\w+)$", (ROOT / "tests/waits.txt").read_text(), re.MULTILINE
    )
    assert sorted(marks) == sorted({wait for wait, _, _ in guards})
    for _, suite, test in guards:
        assert f"CASE({test})" in (ROOT / f"tests/suites/{suite}.c").read_text()


def test_each_part_registers_once_in_the_one_list_of_fork_handlers():
    code = "".join(p.read_text() for p in sources("src") if p.name != "fork.c")
    assert "pthread_atfork" not in code
    listed = re.findall(r"^    (FERRY_FORK_(?!PARTS)\w+),", code, re.MULTILINE)
    assert sorted(re.findall(r"ferry_fork_register\((FERRY_FORK_\w+)", code)) == sorted(listed)
