"""As `stored.py`, for the models and formats that came with 0.2."""

from pathlib import Path

import tiny_models
import tiny_stories
from ranks import on_processes
from released import stored
from released.stored import command

import glassrun

_TWO = "algorithmic_copy,algorithmic_reverse"
_SMALL = "hidden_size=8,num_hidden_layers=1,batch_size=64,filter_size=8,num_heads=2"
_STORIES = "hidden_size=8,slots=4,width=8,batch_size=64,compile_cell=false"
# Adam and an average would each store more copies of its large table of hashed words.
_ENCODER = "pretrained=raw/bert,tuning=lora,head_steps=2,optimizer=sgd,momentum=0,ema=none"
PROBLEMS = [
    "reviews=table --source raw/reviews.csv --text review",
    "tags=table --source raw/dated.csv --label a,b",
    "story=text --source raw/story.txt --vocabulary raw/gpt",
    "babi --source raw/babi --tasks 1,19",
    f"{_TWO} --max-length 3 --train-examples 40",
]
# Each run's flags, and its hparams.
RUNS = {
    "table_net": ("--problem tags --model table_net", "batch_size=16,hidden_sizes=[8]"),
    "pretrained": ("--problem reviews --model pretrained --earlier-gb 0", _ENCODER),
    "pretrained_lm": ("--problem story --model pretrained_lm", "max_length=8,batch_size=32"),
    "babi": ("--problem babi --hparams-set dnc_babi", _STORIES),
    "two_problems": (f"--problem {_TWO} --weights 3,1 --model transformer", _SMALL),
}
NAMES = [*RUNS, "sharded", "fork"]
ROWS = [{"size": 0.5, "town": "Oslo"}, {"size": -1.0, "town": "Köln"}]


def train(name, flags, hparams):
    command(
        f"train {flags} --hparams {hparams},precision=float32 --data-dir data --no-check "
        f"--run-dir runs/{name} --train-steps {stored.STORED_STEPS} --device cpu"
    )


def _train_sharded(rank):
    names = {"problem": "table", "model": "mlp", "data_dir": "data", "run_dir": "runs/sharded"}
    hparams = f"hidden_sizes=[8],precision=float32,train_steps={stored.STORED_STEPS}"
    glassrun.train(**names, hparams=hparams, parallel="fsdp", device="cpu", check=False)


def write():
    """Make the directories in the working folder, after those of `stored.write`."""
    _write_raw_files(Path("raw"))
    for flags in PROBLEMS:
        command(f"datagen --data-dir data --problem {flags}")
    for name, (flags, hparams) in RUNS.items():
        train(name, flags, hparams)
    on_processes(2, _train_sharded)
    glassrun.debug.fork(glassrun.Run("runs/linear"), "runs/fork", step=2, skip_steps=[6]).run()
    command("fit raw/table.csv --run-dir runs/fit --device cpu --hparams train_steps=20,members=1")


def predicted():
    (batch,) = glassrun.predict(glassrun.Run("runs/fit"), ROWS)
    return {f"row {row}": float(one) for row, one in enumerate(batch["probability"])}


def rewound():
    """A step from before the last checkpoint, which takes the history and the earlier ones."""
    moment = glassrun.debug.rewind(glassrun.Run("runs/two_problems"), 3)
    return {"loss": moment.loss, "examples": sum(moment.examples)}


def results():
    """As `stored.results`."""
    return {"fit": predicted(), "rewound": rewound()} | stored.results_of(NAMES)


def _write_raw_files(folder):
    tiny_models.reviews(folder / "reviews.csv")
    tiny_models.text_encoder(folder / "bert")
    tiny_models.language_model(folder / "gpt")
    tiny_stories.write(folder / "babi")
    (folder / "story.txt").write_text("the cat sat down\n" * 100)
    rows = (f"2020-01-{1 + n % 28:02},{n % 7},{n / 7:.2f},{n * n % 13 / 3:.2f}" for n in range(60))
    (folder / "dated.csv").write_text("\n".join(["day,size,a,b", *rows]))
