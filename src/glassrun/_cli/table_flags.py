"""The flags that say how to read a table, where that differs from training."""

from typing import Annotated

from typer import Option

READING = "How to read a table"
Decimal = Annotated[
    str | None, Option(help="The decimal mark. Default: as in training.", rich_help_panel=READING)
]
DateOrder = Annotated[
    str | None, Option(help="dmy or mdy. Default: as in training.", rich_help_panel=READING)
]
NoHeader = Annotated[
    bool,
    Option(
        "--no-header",
        help="The first row is data. Columns are named column_1 and so on.",
        rich_help_panel=READING,
    ),
]
Sheet = Annotated[
    str | None,
    Option(help="The sheet of a workbook. Default: the largest.", rich_help_panel=READING),
]
