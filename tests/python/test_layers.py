"""Each folder includes only from those above it, as docs/architecture.md says."""

import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
LAYERS = re.findall(r"^\| `src/(\w+)/`", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def included_by(folder):
    sources = [p for p in (ROOT / folder).rglob("*") if p.suffix in (".c", ".h", ".cu", ".cuh")]
    assert sources
    return {name for p in sources for name in re.findall(r'#include "(\w+)/', p.read_text())}


def test_the_librarys_includes_point_one_way():
    assert sorted(LAYERS) == sorted(p.name for p in (ROOT / "src").iterdir() if p.is_dir())
    for index, layer in enumerate(LAYERS):
        assert included_by(f"src/{layer}") <= set(LAYERS[: index + 1]), layer


def test_its_users_see_only_the_public_headers():
    for folder in ("include", "cli", "python", "bench", "examples"):
        assert included_by(folder).isdisjoint(LAYERS), folder
