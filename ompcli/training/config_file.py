"""Training options as TOML: `--config` reads them, and every run writes its own."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from ompcli.core.errors import InputError, did_you_mean
from ompcli.core.files import write_text
from ompcli.core.options import TrainOptions, flag, given, option_hints
from ompcli.core.radius import format_radius

CONFIG_FILE = "config.toml"


def read_options(file: Path) -> dict[str, Any]:
    """Return a file's options, `out` among them, by their Python names."""
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read --config {file} ({error.strerror})") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not in UTF-8: save it so") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{file} is not TOML ({error}): write lines such as epochs = 10 and eps = '8/255'"
        ) from None
    names = {_key(name): name for name in (*option_hints(TrainOptions), "out")}
    options = {}
    for key, value in table.items():
        name = names.get(_key(key))
        if name is None:
            hint = did_you_mean(key, names)
            raise InputError(f"{file} sets '{key}', which is no option of train: {hint}Mend it")
        if name in options:
            raise InputError(f"{file} sets {flag(name)} twice: keep one")
        options[name] = value
    return options


def write_options(folder: Path, options: Mapping[str, Any]) -> None:
    table = {_key(name): value for name, value in sorted(given(options).items())}
    if "eps" in table and "/" in (fraction := format_radius(table["eps"])):
        table["eps"] = fraction
    header = f"# To train this again: ompcli train --config {CONFIG_FILE}\n"
    write_text(folder / CONFIG_FILE, header + tomli_w.dumps(table))


def _key(name: str) -> str:
    return flag(name).lstrip("-")
