"""The flags of a search for text, which `predict` and `eval` share."""

from typing import Annotated, Any

from typer import Option

WRITING = "For a model that writes text"
BeamSize = Annotated[
    int | None,
    Option(help="The hypotheses to keep. Default: 1, which is greedy.", rich_help_panel=WRITING),
]
Alpha = Annotated[
    float | None, Option(help="A beam's length penalty. Default: 0.6.", rich_help_panel=WRITING)
]
MaxNewTokens = Annotated[
    int | None, Option(help="The most tokens in an answer.", rich_help_panel=WRITING)
]


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
