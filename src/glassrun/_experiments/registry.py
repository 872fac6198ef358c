"""Gives names to models and hparams sets."""

from collections.abc import Callable
from typing import TypeVar

from glassrun._experiments.recipe import Recipe
from glassrun._tasks.hparams import HParams
from glassrun._util.errors import GlassrunError
from glassrun._util.names import add

R = TypeVar("R", bound=type[Recipe])


def register_model(name: str) -> Callable[[R], R]:
    """A class decorator that gives a `Recipe` the name by which `--model` finds it."""

    def register(recipe: R) -> R:
        if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
            raise GlassrunError(f"The model {name!r} must be a class derived from glassrun.Recipe.")
        add("model", name, recipe)
        return recipe

    return register


def register_hparams(name: str, model: str, hparams: HParams) -> None:
    """Give some settings of `model` the name by which `--hparams-set` finds them."""
    add("hparams set", name, (model, hparams))
