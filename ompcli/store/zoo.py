"""The models that ship with ompcli."""

from pathlib import Path

DEFAULT_MODEL = "sample-omp-c"


def zoo_entries() -> dict[str, Path]:
    """Return each entry's folder by its name."""
    package = Path(__file__).parents[1]
    # A wheel carries the zoo inside the package; a checkout has it beside.
    root = package / "_zoo" if (package / "_zoo").is_dir() else package.parent / "zoo"
    return {config.parent.name: config.parent for config in sorted(root.glob("*/config.json"))}
