"""An option that is given twice is never dropped: it takes several values, or it is refused."""

from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from ompcli.core.errors import InputError


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if isinstance(each, TyperOption)]
        single = [each for each in options if not (each.multiple or each.is_flag)]
        # The parser keeps an option's last value alone, unless it is told to expect several.
        for option in single:
            option.multiple = True
        parser = self.make_parser(ctx)
        for option in single:
            option.multiple = False
        given, _, _ = parser.parse_args(list(args))
        for option in single:
            values = list(dict.fromkeys(given.get(option.name or "", ())))
            if len(values) > 1:
                raise InputError(
                    f"{option.opts[0]} takes one value, and was given {' and '.join(values)}: "
                    "keep one of them"
                )
        return super().parse_args(ctx, args)


def refuse_repeats(app: typer.Typer) -> None:
    """Make every command of the app, and of the apps within it, check its options."""
    for command in app.registered_commands:
        command.cls = _Command
    for group in app.registered_groups:
        assert group.typer_instance is not None
        refuse_repeats(group.typer_instance)
