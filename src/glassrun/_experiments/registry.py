"""Gives names to models and hparams sets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from glassrun._data.info import DataInfo
from glassrun._experiments.assembly import trainer_by_name
from glassrun._experiments.recipe import Recipe
from glassrun._runs.run import RegisteredModel
from glassrun._tasks.hparams import HParams, stored_hparams
from glassrun._training.trainer import Trainer
from glassrun._util.errors import GlassrunError
from glassrun._util.names import add

R = TypeVar("R", bound=type[Recipe])


@dataclass(frozen=True)
class RegisteredRecipe(RegisteredModel):
    recipe_class: type[Recipe]

    def recipe(self, hparams: Mapping[str, Any], data: DataInfo) -> Recipe:
        return self.recipe_class(stored_hparams(self.recipe_class.hparams_class, hparams), data)

    def trainer(self, run_dir: str, options: Mapping[str, Any]) -> Trainer:
        return trainer_by_name(run_dir, **options)


def register_model(name: str) -> Callable[[R], R]:
    """A class decorator that gives a `Recipe` the name by which `--model` finds it."""

    def register(recipe: R) -> R:
        if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
            raise GlassrunError(f"The model {name!r} must be a class derived from glassrun.Recipe.")
        add("model", name, RegisteredRecipe(recipe))
        return recipe

    return register


def register_hparams(name: str, model: str, hparams: HParams) -> None:
    """Give some settings of `model` the name by which `--hparams-set` finds them."""
    add("hparams set", name, (model, hparams))
