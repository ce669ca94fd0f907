"""The flags that say what to do with a result."""

from typing import Annotated

from ompcli.cli.flags import option

Name = Annotated[
    list[str] | None, option("A model's name in tables: one for each.", "--name", metavar="TEXT")
]
Format = Annotated[str | None, option("table (default), markdown, latex or csv.", metavar="NAME")]
PerImage = Annotated[str | None, option("Write a line for each image.", metavar="FILE.csv")]
FailUnder = Annotated[
    str | None,
    option("Exit with 3 if a figure is lower, black-box or not reliable.", metavar="PERCENT"),
]
