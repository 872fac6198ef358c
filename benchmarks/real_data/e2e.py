"""BLEU on E2E NLG's test set, after `glassrun fit` with its defaults and a limit on the time.

python benchmarks/real_data/e2e.py DATA RUN_DIR [--seconds 1150] [--no-test]    # DATA holds e2e/

BLEU is sacrebleu's with its defaults, against all of a prompt's references. `fit` sees only the
training file, and the beam search is chosen on a third of the development set's prompts. The same
RUN_DIR with more seconds trains on, which gives a longer run. The command takes about 50 seconds
more than its limit, to start and to print its summary. While you try settings, give --no-test.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import glassrun
from glassrun._data.chats.layouts import read_chats
from glassrun._experiments.recipe import recipe_task
from glassrun._serving.answer_scores import scores_of
from glassrun._serving.writers import ChatWriter
from glassrun._util.allocator import keep_freed_memory

COLUMNS, MOST_TOKENS = ("mr", "ref"), 80
GREEDY = {"beam_size": 1}
BEAMS = [{"beam_size": 4, "alpha": alpha} for alpha in (1.0, 1.5, 2.0)]


def chats_in(path, every=1):
    """Those of every so many prompts, with all their references."""
    chats = [row.chat for row in read_chats(path, COLUMNS)]
    prompts = {*sorted({str(chat.prompt()) for chat in chats})[::every]}
    return [chat for chat in chats if str(chat.prompt()) in prompts]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--seconds", default="1150")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--hparams", help="for fit, in place of its defaults")
    parser.add_argument("--no-test", action="store_true", help="score only the development set")
    options = parser.parse_args()
    folder, started = options.data / "e2e", time.monotonic()
    fit = [sys.executable, "-m", "glassrun", "fit", folder / "trainset.csv.gz"]
    fit += ["--prompt", COLUMNS[0], "--answer", COLUMNS[1], "--pretrained", options.model]
    fit += ["--hparams", options.hparams] if options.hparams else []
    subprocess.run([*fit, "--seconds", options.seconds, "--run-dir", options.run_dir], check=True)
    print(f"fit took {time.monotonic() - started:.0f} seconds.", flush=True)

    keep_freed_memory()
    run = glassrun.Run(options.run_dir)
    writer = ChatWriter(run.load(), recipe_task(run.recipe()))

    def bleu(name, chats, search):
        settings = glassrun.DecodeOptions(max_new_tokens=MOST_TOKENS, **search)
        found = scores_of(writer, chats, settings)
        shown = f"BLEU {found['bleu']:.1f}, {found['stopped']:.1%} stop by themselves"
        print(f"{name}, {found['prompts']} prompts, {search}: {shown}", flush=True)
        return found["bleu"]

    development = chats_in(folder / "devset.csv.gz", every=3)
    bleu("development", development, GREEDY)
    chosen = max(BEAMS, key=lambda search: bleu("development", development, search))
    if options.no_test:
        return
    test = chats_in(folder / "testset_w_refs.csv.gz")
    for search in (GREEDY, chosen):
        bleu("test", test, search)


if __name__ == "__main__":
    main()
