"""Installing a package that has entry points, for one test."""

import tomllib
from pathlib import Path


def install(package, monkeypatch):
    """Write what pip would leave of the package, in a folder of the test's own."""
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    (installed := Path(f"site/{project['name'].replace('-', '_')}-1.0.dist-info")).mkdir(
        parents=True
    )
    (installed / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1.0\n")
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {place}" for name, place in points.items())]
    (installed / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(package)
    monkeypatch.syspath_prepend(installed.parent.resolve())
