"""`glassrun probe`"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import glassrun
from glassrun._cli.app import Checkpoint, DataDir, Device, Imports, WhichProblem, app
from glassrun._cli.subjects import AllowPrograms, OptionalRunDir, subject_of
from glassrun._util.errors import GlassrunError, log

Check = Callable[[Path], None]  # Refuses a file that must not be replaced.


@app.command()
def probe(
    run_dir: OptionalRunDir = None,
    patterns: Annotated[
        list[str] | None,
        Argument(
            help="Names of probes or modules, in which * matches any text. Leave them out to list "
            "all. With --step, a script and its arguments may follow, after --."
        ),
    ] = None,
    output: Annotated[Path | None, Option(help="A folder for .npz files and pictures.")] = None,
    time: Annotated[
        int | None, Option(help="Of a probe that fires several times, show only this one, from 0.")
    ] = None,
    step: Annotated[
        int | None, Option(help="Rewind to this step of training, and take its own batch.")
    ] = None,
    text: Annotated[
        str | None, Option(help="Draw the attention over this sentence, as attention.html.")
    ] = None,
    split: Annotated[str, Option(help="The split to take the batch from.")] = "eval",
    example: Annotated[int, Option(min=0, help="The batch's first example.")] = 0,
    batch_size: Annotated[
        int, Option(min=1, help="Examples to take, up to the run's batch size.")
    ] = 1,
    checkpoint: Checkpoint = None,
    allow_programs: AllowPrograms = False,
    data_dir: DataDir = None,
    device: Device = None,
    problem: WhichProblem = None,
    imports: Imports = None,
) -> None:
    """Run a checkpoint, or any step of training, and show the tensors inside it."""
    from glassrun._cli.output import check_output, files_among
    from glassrun._cli.runs import open_run
    from glassrun._data.text.starts import tell_problem
    from glassrun._probes import probing
    from glassrun._torch.devices import pick_device

    words = patterns or []
    first = next(
        (n for n, word in enumerate(words) if word.endswith(".py") or word == "-m"), len(words)
    )
    patterns, script = words[:first], words[first:]
    if not patterns and text is None and (output or time is not None):
        raise GlassrunError("--output and --time need a pattern. '*' matches everything.")
    if step is not None and (split, example, batch_size, checkpoint) != ("eval", 0, 1, None):
        raise GlassrunError(
            "--step takes that step's own weights and batch, so it cannot go with --checkpoint, "
            "--split, --example or --batch-size."
        )

    def checker(place: Any) -> Check:
        return lambda path: check_output(path, place, checkpoint, *files_among(script, imports))

    if step is not None:
        from glassrun._core.program import ask
        from glassrun.debug._replay import store_of, trainer_of

        how: Any = {"changes": {"data_dir": data_dir, "device": device}}
        with subject_of(run_dir, script, imports, allow_programs=allow_programs, **how) as run:
            check = checker(store_of(run).location)
            if text is None:
                _show(ask(run, _at_step, step, patterns, time), output, check)
                return
            recipe = None if script else getattr(run := trainer_of(run), "recipe", None)
            model = glassrun.debug.rewind(run, step).model if recipe else None
            if run_dir and model:
                tell_problem(model, open_run(run_dir, (), problem).data)
            _draw(recipe, model, text, patterns, output, check)
        return
    if script or run_dir is None:
        raise GlassrunError("Give --run-dir, or a script together with --step.")
    run = open_run(run_dir, imports, problem)
    recipe = run.recipe()
    model = run.load(step=checkpoint).to(pick_device(device))
    if text is not None:
        _draw(recipe, model, text, patterns, output, checker(run_dir))
        return
    reader = recipe.reader(run.records(split, data_dir), False)
    batch = probing.take_examples(reader, example, batch_size)
    _show(_found(model, recipe.loss, batch, patterns, time), output, checker(run_dir))


def _at_step(run: Any, step: int, patterns: list[str], time: int | None) -> Any:
    from glassrun._core.program import Program
    from glassrun.debug._replay import trainer_of

    moment = glassrun.debug.rewind(
        run := run if isinstance(run, Program) else trainer_of(run), step
    )
    log.info(str(moment).splitlines()[0])
    loss = run.loss
    if isinstance(run, Program):
        batch: Any = run.batch(step)

        def loss(model: Any, data: Any) -> Any:
            return run.loss(batch.holding(data))

    with moment.seeded():
        return _found(moment.model, loss, moment.batch, patterns, time)


def _found(model: Any, loss: Any, batch: Any, patterns: list[str], time: int | None) -> Any:
    """The tensors that match, or with no pattern the lines that list them all."""
    from glassrun._probes import probing

    if not patterns:
        return list(probing.list_probes(model, loss, batch))
    return dict(probing.run_probes(model, loss, batch, *patterns, time=time))


def _show(found: Any, output: Path | None, check: Check) -> None:
    from glassrun._probes import probing

    if isinstance(found, list):
        print("\n".join(found))
        return
    if output:
        probing.save_probes(found, output, check)
        log.info(f"Saved the arrays and pictures in {output}")
    print("\n\n".join(probing.describe(name, values) for name, values in found.items()))


def _draw(
    recipe: Any, model: Any, text: str, patterns: list[str], output: Path | None, check: Check
) -> None:
    from glassrun._cli.output import write_lines
    from glassrun._experiments.recipe import recipe_task
    from glassrun.debug._attention import attention_layers, attention_page

    if recipe is None:
        raise GlassrunError("--text needs a registered model, whose run holds its vocabulary.")
    check(page := (output or Path()) / "attention.html")
    layers = attention_layers(recipe_task(recipe), model, text, patterns)
    write_lines([attention_page(layers, text)], page)
    log.info(f"Drew {sum(len(layer.weights) for layer in layers)} heads in {page}")
