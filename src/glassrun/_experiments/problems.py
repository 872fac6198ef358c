"""A recipe's reader and evaluator over a run's problems, whether there is one or several."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from glassrun._data.info import MANIFEST
from glassrun._data.readers.mixture import Layout, Mixture, layout_of, with_layout
from glassrun._data.readers.reader import InputReader, reading_of
from glassrun._data.remote import local_data_dir, problems_in
from glassrun._data.several import problem_names
from glassrun._data.split_records import by_problem
from glassrun._experiments.options import TrainOptions
from glassrun._experiments.recipe import Recipe
from glassrun._training.evaluation.by_problem import ProblemsEvaluator
from glassrun._training.evaluation.evaluator import Evaluator
from glassrun._util.errors import GlassrunError, option
from glassrun._util.files import StrPath
from glassrun._util.names import entries, find
from glassrun._util.settings import parse_overrides
from glassrun.records import Records


def named_problems(given: str | Sequence[str] | None, data_dir: StrPath | None) -> list[str]:
    if given is None:
        found = problems_in(data_dir) if data_dir else []
        if len(found) == 1:
            return found
        hint = (
            f"{data_dir} holds {', '.join(found)}"
            if found
            else "`glassrun list problems` shows them"
        )
        raise GlassrunError(f"Missing {option('problem')}. {hint}.")

    # Finished data describes itself, so training does not need the problem's code.
    def is_made(name: str) -> bool:
        return data_dir is not None and (local_data_dir(data_dir, name) / name / MANIFEST).is_file()

    names = problem_names(given, lambda name: is_made(name) or name in entries("problem"))
    return [name if is_made(name) else str(find("problem", name).name) for name in names]


def mixed(reader: InputReader, records: Records, options: TrainOptions) -> InputReader:
    """The reader that a recipe made of all the problems' records, taking each at its weight."""
    sizes = {name: len(own) for name, own in by_problem(records).items()}
    if "" in sizes:
        return reader
    mixture = reading_of(reader).source
    if not (layout := layout_of(mixture)) and len(whole := mixture) == len(records):
        spans = {name: range(size) for name, size in sizes.items()}
        mixture = Mixture(spans)
        layout = Layout(mixture.names, [*spans.values()], False, None, whole=whole)
    if layout is None or layout.names != tuple(sizes):
        raise GlassrunError(
            "This model cannot learn several problems: its reader makes other examples out of the "
            "records, so nothing tells which problem each belongs to."
        )
    layout = layout.weighed(_by_name(options.weights, mixture), options.mixture_temperature)
    return dataclasses.replace(reader, source=with_layout(mixture, layout))


def _by_name(weights: Any, mixture: Mixture) -> Any:
    if isinstance(weights, str):
        weights = parse_overrides(weights) if "=" in weights else weights.split(",")
    if weights is None or isinstance(weights, Mapping):
        return weights
    if len(weights) != len(mixture.names):
        raise GlassrunError(
            f"There are {len(weights)} weights for the {len(mixture.names)} problems "
            f"{', '.join(mixture.names)}. Give {option('weights')} one for each."
        )
    return dict(zip(mixture.names, weights, strict=True))


def evaluator_of(recipe: Recipe, records: Records, max_batches: int | None = None) -> Evaluator:
    whole = recipe.reader(records, False)
    if "" in (parts := by_problem(records)):
        return Evaluator(recipe.loss, whole, max_batches=max_batches)
    each = {name: recipe.reader(own, False) for name, own in parts.items()}
    return ProblemsEvaluator(recipe.loss, whole, max_batches=max_batches, each=each)
