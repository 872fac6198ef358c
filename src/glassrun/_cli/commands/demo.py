"""`glassrun demo`"""

import importlib.util
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import resources
from pathlib import Path

from glassrun._cli.app import RunDir, app
from glassrun._util.errors import GlassrunError
from glassrun._util.files import local_path


@app.command()
def demo(run_dir: RunDir = Path("runs", "demo")) -> None:
    """Record a faulty script and rewind it, and then train on digits. Needs no network."""
    folder = _new_folder(local_path(run_dir))
    script = resources.files("glassrun._cli") / "demo_script.py"
    (folder / "train.py").write_bytes(script.read_bytes())
    print(f"1. Record and rewind {folder / 'train.py'}, an ordinary script with two faults.")
    for command in ("record --run-dir runs/a", "rewind --run-dir runs/a --step 29"):
        _show(f"{command} train.py --lr 0.01", folder)
    print("\n2. Train with glassrun's own trainer, and an evaluator beside it.\n", flush=True)
    _train(run_dir)
    print(f"Open the dashboards with: {shlex.join([_own_command(), 'board', str(run_dir)])}")
    print(
        f"Ask why the script's loss spiked with: cd {shlex.quote(str(folder))} && "
        f"{shlex.quote(_own_command())} explain --run-dir runs/a train.py --lr 0.01"
    )


def _new_folder(run_dir: Path) -> Path:
    """The script of an earlier demo may have been edited since, so it is left alone."""
    names = itertools.chain(["script"], (f"script-{n}" for n in itertools.count(2)))
    folder = next(run_dir / name for name in names if not (run_dir / name).exists())
    folder.mkdir(parents=True)
    return folder


def _show(command: str, folder: Path) -> None:
    print(f"\n$ glassrun {command}", flush=True)
    words = [sys.executable, "-m", "glassrun", *command.split()]
    if status := subprocess.run(words, cwd=folder).returncode:
        raise GlassrunError(f"That command failed, with status {status}.")


def _train(run_dir: Path) -> None:
    import torch

    from glassrun._data.datagen import datagen
    from glassrun._experiments.assembly import trainer_by_name
    from glassrun._runs.run import Run
    from glassrun._runs.store import Store
    from glassrun.debug._report.page import report

    # Two processes with several threads each would slow one another down.
    torch.set_num_threads(1)
    datagen("digits", run_dir / "data")
    trainer = trainer_by_name(
        run_dir,
        problem="digits",
        hparams_set="convnet_digits",
        data_dir=run_dir / "data",
        eval_every=0,
        save_every=50,
        histograms_every=50,
        keep=0,
    )
    with ExitStack() as cleanup:
        steps = cleanup.enter_context(closing(trainer.iterate()))
        # Started once the trainer holds the run, the evaluator cannot take a resumed one for dead.
        next(steps, None)
        cleanup.enter_context(_evaluator_watching(run_dir))
        for _ in steps:
            pass
    store = Store(run_dir)
    results = store.read_results("eval", store.checkpoints.steps()[-1])
    print(f"Accuracy on {results['examples']} held-out digits: {results['accuracy']:.2%}")
    if importlib.util.find_spec("uplot"):
        page = report(Run(run_dir), run_dir / "report.html")
        print(f"Open the report: {page.absolute().as_uri()}")
    else:
        print('With the extra "report" installed, the demo also writes a report of the run.')


@contextmanager
def _evaluator_watching(run_dir: Path) -> Iterator[None]:
    """Its lines pass through this process, which keeps them above the progress bar."""
    with subprocess.Popen(
        [sys.executable, "-m", "glassrun", "eval", "--watch", "--run-dir", run_dir],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as evaluator:

        def relay() -> None:
            for line in evaluator.stdout or ():
                print(line, end="", file=sys.stderr)

        relaying = threading.Thread(target=relay)
        relaying.start()
        try:
            yield
            if evaluator.wait():
                raise GlassrunError(f"The evaluator failed, with status {evaluator.returncode}.")
        finally:
            evaluator.kill()
            relaying.join()


def _own_command() -> str:
    """As it must be typed: `make demo` runs glassrun from an environment that is not on PATH."""
    started_as = Path(sys.argv[0])
    return (
        str(started_as.absolute())
        if started_as.stem == "glassrun" and not shutil.which("glassrun")
        else "glassrun"
    )
