"""Loads a checkpoint's weights into a model, those that it leaves out included."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from glassrun._runs.checkpoints import MODEL, STATE, Checkpoint, Checkpoints, verified
from glassrun._runs.mirror import location_of, mirror_of
from glassrun._runs.store import checkpoint_folder
from glassrun._runs.tensor_files import read_tree
from glassrun._torch.digests import checksum
from glassrun._torch.modules import named_state, plain_name
from glassrun._util.errors import GlassrunError, log, warn
from glassrun._util.files import way_to
from glassrun._util.redaction import redacted

Adapt = Callable[[nn.Module, dict[str, Any], Path], dict[str, Any]]
"""Makes the weights of a checkpoint's folder mean to a model what they meant to their own."""


def read_weights(
    path: Path, model: nn.Module, only: Container[str] | None = None
) -> dict[str, Any]:
    """A weights file, each tensor sharded as the model's own is."""
    state = named_state(model)
    weights: dict[str, Any] = read_tree(path, lambda at: state.get(at[0]), only)
    return weights


def load_fitting(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
    """Load the weights that fit the model, and say for each other name why it does not."""
    unfit = _misfits(model, weights)
    own_names = {plain_name(name): name for name in model.state_dict(keep_vars=True)}
    fitting = {own_names[name]: value for name, value in weights.items() if name not in unfit}
    model.load_state_dict(fitting, strict=False)
    return unfit


def load_weights(
    model: nn.Module, checkpoint: Checkpoint, read: Mapping[str, Any] | None = None
) -> None:
    """Load a whole model from a checkpoint, or refuse one that is another."""
    folder, state = checkpoint
    weights = read or read_weights(folder / MODEL, model)
    unfit = {k: why for k, why in _misfits(model, weights).items() if k not in state["left_out"]}
    if unfit:
        raise GlassrunError(
            f"The model differs from the one in {folder}:\n{_listed(unfit)}\n"
            "Use the model that was trained, or start a new run from this one with warm_start."
        )
    _supply_left_out(model, checkpoint, state["left_out"])
    load_fitting(model, weights)


def take_fitting(model: nn.Module, checkpoint: Checkpoint, adapt: Adapt | None = None) -> set[str]:
    """A warm start. Returns the names of the weights that it gave."""
    folder, state = checkpoint
    weights = read_weights(folder / MODEL, model)
    weights = adapt(model, weights, folder) if adapt else weights
    own, digests = named_state(model), state.get("left_out_digests", {})
    shared = [k for k, (shape, _) in digests.items() if k in own and list(own[k].shape) == shape]
    _supply_left_out(model, checkpoint, shared)
    unfit = {name: why for name, why in load_fitting(model, weights).items() if name not in shared}
    if not (taken := weights.keys() - unfit.keys()):
        raise GlassrunError(f"No weight in {folder} fits the model:\n{_listed(unfit)}")
    log.info(f"Warm start: took {len(taken)} weights from {folder}.")
    if unfit:
        warn(f"These weights did not fit, and start afresh or are unused:\n{_listed(unfit)}")
    return {*taken, *shared}


def digest_of(weight: Tensor) -> list[Any]:
    return [list(weight.shape), checksum(weight)]


def describe_sources(sources: Collection[Path], run_dir: Path) -> list[list[str]]:
    """Each by its full path, and by the way from the run, in case they have moved together."""
    return [[redacted(location_of(source)), way_to(source, run_dir)] for source in sources]


def left_out_sources(checkpoint: Checkpoint) -> Iterator[Path]:
    """The checkpoints that may hold what this one leaves out."""
    folder, state = checkpoint
    for far, near in state.get("left_out_from", ()):
        beside = Path(folder.resolve().parents[1], near).resolve()
        for source in dict.fromkeys([beside, checkpoint_folder(far)]):
            # That run may have gone on and pruned it. Weights that it keeps frozen are still there.
            siblings = Checkpoints(source.parent)
            candidates = (source, *map(siblings.path, siblings.steps()[-1:]))
            if found := next((one for one in candidates if (one / STATE).is_file()), None):
                yield verified(found, (MODEL,)).folder if mirror_of(found) else found


def _supply_left_out(model: nn.Module, checkpoint: Checkpoint, names: Collection[str]) -> None:
    """The model function gives them, or else the checkpoint that the run took them from."""
    folder, state = checkpoint
    digests = state.get("left_out_digests", {})

    def wrong(among: Collection[str]) -> list[str]:
        own = named_state(model)
        checked = (name for name in among if name in digests)
        return [k for k in checked if k not in own or digest_of(own[k]) != digests[k]]

    missing = wrong(names)
    for source in left_out_sources(checkpoint):
        if missing:
            load_fitting(model, read_weights(source / MODEL, model, set(missing)))
            missing = wrong(missing)
    if missing:
        places = [far for far, _ in state.get("left_out_from", ())]
        raise GlassrunError(
            f"The checkpoint {folder} leaves out frozen weights, and the model's are not the ones "
            f"that it was trained with:\n{_listed(dict.fromkeys(missing, 'other values'))}\n"
            + (
                f"They should come from the warm start, {' and '.join(places)}, or else from "
                "the model function. Put that checkpoint back, or load its weights in the function."
                if places
                else "They should come from the model function. Give it the pretrained weights, "
                "the version and the code that it had in training."
            )
        )


def _misfits(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
    state = named_state(model)
    unfit = {name: "only in the checkpoint" for name in weights if name not in state}
    for name, own in state.items():
        if name not in weights:
            unfit[name] = "only in the model"
        elif isinstance(own, Tensor) and not nn.parameter.is_lazy(own):
            saved = weights[name].shape
            if saved != own.shape:
                unfit[name] = f"{list(saved)} in the checkpoint, {list(own.shape)} in the model"
    return unfit


def _listed(unfit: Mapping[str, str], most: int = 20) -> str:
    lines = [f"  {name}: {why}" for name, why in unfit.items()]
    return "\n".join(lines[:most] + [f"  and {len(lines) - most} more"] * (len(lines) > most))
