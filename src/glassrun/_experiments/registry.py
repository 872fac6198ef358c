"""Problems, models and hparams sets by name."""

from collections.abc import Callable
from typing import TypeVar

from glassrun._datasets.problem import Problem
from glassrun._experiments.recipe import Recipe
from glassrun._tasks.hparams import HParams
from glassrun._util.errors import GlassrunError
from glassrun._util.names import add, find

R = TypeVar("R", bound=type[Recipe])


def register_model(name: str) -> Callable[[R], R]:
    """Name a Recipe class for `--model`."""

    def register(recipe: R) -> R:
        if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
            raise GlassrunError(f"The model {name!r} must be a class derived from glassrun.Recipe.")
        add("model", name, recipe)
        return recipe

    return register


def register_hparams(name: str, model: str, hparams: HParams) -> None:
    """Name a model's settings for `--hparams-set`."""
    add("hparams set", name, (model, hparams))


def problem(name: str) -> type[Problem]:
    found: type[Problem] = find("problem", name)
    return found


def model(name: str) -> type[Recipe]:
    found: type[Recipe] = find("model", name)
    return found


def hparams_set(name: str) -> tuple[str, HParams]:
    found: tuple[str, HParams] = find("hparams set", name)
    return found
