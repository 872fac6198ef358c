"""`glassrun fit` with its defaults on public data, beside scikit-learn.

    python benchmarks/real_data/fit.py [NAME ...] [--data DATA] [--pictures FOLDER ...]

DATA, by default $GLASSRUN_TEST_DATA, holds tables/ and banking77/. `fit` is given the training rows
alone, and each test set is scored once, through `predict`. Times are of the whole command.
"""

import argparse
import csv
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import ensemble, metrics
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import glassrun


def adult(data, seed):
    names = [*(f"c{n}" for n in range(14)), "income"]
    files = (data / f"tables/adult-{split}.csv.gz" for split in ("train", "test"))
    frames = [pd.read_csv(file, names=names, skipinitialspace=True) for file in files]
    return [frame.assign(income=frame["income"].str.rstrip(".")) for frame in frames]


def table(name, **options):
    def read(data, seed):
        frame = pd.read_csv(data / "tables" / name, **options)
        return train_test_split(frame, test_size=0.2, random_state=seed)

    return read


def banking(data, seed):
    return [pd.read_csv(data / f"banking77/{split}.csv") for split in ("train", "test")]


def for_trees(train, test, label):
    """Trees get the parts of dates and the time between them too, as a careful user would do."""
    both = pd.concat([train, test]).drop(columns=label)
    if "pickup" in both:
        start, end = pd.to_datetime(both.pop("pickup")), pd.to_datetime(both.pop("dropoff"))
        both["seconds"] = (end - start).dt.total_seconds()
        for name, times in (("start", start.dt), ("end", end.dt)):
            both[f"{name}_hour"] = times.hour + times.minute / 60
            both[f"{name}_weekday"], both[f"{name}_day"] = times.day_of_week, times.day_of_year
    for name in [name for name in both if not pd.api.types.is_numeric_dtype(both[name])]:
        column = both.pop(name)
        if len(known := column[: len(train)].dropna().unique()) <= 255:  # the trees' limit
            both[name] = pd.Categorical(column.where(column.isin(known)), known)
    return both[: len(train)], both[len(train) :]


def auc(train, test, label, found):
    chances = found[f"probability.{max(train[label])}"]
    x, new = for_trees(train, test, label)
    trees = ensemble.HistGradientBoostingClassifier(random_state=0).fit(x, train[label])
    both = (chances, trees.predict_proba(new)[:, 1])
    return "AUC", "HistGradientBoosting", [metrics.roc_auc_score(test[label], one) for one in both]


def rmse(train, test, label, found):
    x, new = for_trees(train, test, label)
    trees = ensemble.HistGradientBoostingRegressor(random_state=0).fit(x, train[label])
    both = (found["value"], trees.predict(new))
    errors = [metrics.root_mean_squared_error(test[label], one) for one in both]
    return "RMSE", "HistGradientBoosting", errors


def macro_f1(train, test, label, found):
    names = label.split(",")
    peer = make_pipeline(StandardScaler(), OneVsRestClassifier(LogisticRegression(max_iter=1000)))
    theirs = peer.fit(train.drop(columns=names), train[names]).predict(test.drop(columns=names))
    ours = np.stack([found[f"probability.{name}"] > 0.5 for name in names], 1)
    scores = [metrics.f1_score(test[names], one, average="macro") for one in (ours, theirs)]
    return "macro F1", "logistic regression", scores


def accuracy(train, test, label, found):
    peer = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(C=10, max_iter=300))
    theirs = peer.fit(train["text"], train[label]).predict(test["text"])
    scores = [np.mean(test[label].to_numpy() == np.array(one)) for one in (found["class"], theirs)]
    return "accuracy", "TF-IDF, logistic regression", scores


EMOTIONS = "amazed-suprised,happy-pleased,relaxing-calm,quiet-still,sad-lonely,angry-aggresive"
SMS = {"sep": "\t", "names": ["label", "text"], "quoting": csv.QUOTE_NONE}
TASKS = {
    "titanic": (table("titanic.csv"), "survived", auc),
    "adult": (adult, "income", auc),
    "churn": (table("churn.csv", na_values=" "), "Churn", auc),
    "diamonds": (table("diamonds.csv.gz"), "price", rmse),
    "taxis": (table("taxis.csv", usecols=lambda name: name not in ("total", "tip")), "fare", rmse),
    "emotions": (table("emotions.csv"), EMOTIONS, macro_f1),
    "sms": (table("sms.tsv", **SMS), "label", accuracy),
    "banking77": (banking, "category", accuracy),
}


def fit(source, run_dir, *flags):
    """The run, and the command's wall and CPU time as text."""

    def clocks():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.monotonic(), usage.ru_utime + usage.ru_stime])

    before = clocks()
    command = [sys.executable, "-m", "glassrun", "fit", source, "--run-dir", run_dir, *flags]
    with Path(f"{run_dir}.log").open("w") as log:
        subprocess.run(command, stdout=log, stderr=log, check=True)
    return glassrun.Run(run_dir), "{:.0f} s wall, {:.0f} s CPU".format(*clocks() - before)


def predictions(run, source):
    with warnings.catch_warnings(action="ignore", category=glassrun.GlassrunWarning):
        return glassrun.predict_frame(run, source)


def on_pictures(run, source):
    model, features, found = run.load(), [], {}
    model.encoder.register_forward_hook(lambda _, given, vectors: features.append(vectors.numpy()))
    for split in ("train", "val"):
        features.clear()
        results = glassrun.predict_frame(model, source / split, data=run.data, batch_size=32)
        truth = np.array([Path(file).parent.name for file in results["file"]])
        found[split] = np.concatenate(features), truth
    peer = LogisticRegression(max_iter=1000).fit(*found["train"])
    return np.mean(results["class"] == truth), peer.score(*found["val"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, default=os.environ.get("GLASSRUN_TEST_DATA"))
    parser.add_argument("names", nargs="*", help=f"Default: all of {', '.join(TASKS)}, pictures.")
    parser.add_argument(
        "--pictures", type=Path, nargs="+", default=(), help="Each has classes in train/ and val/."
    )
    parser.add_argument("--keep", type=Path, help="A new folder for the runs and their logs.")
    parser.add_argument("--seed", type=int, default=0, help="Splits data that has no test set.")
    flags = parser.parse_args()
    if flags.data is None:
        return print("Skipped: name the folder of data with --data or GLASSRUN_TEST_DATA.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = flags.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        for source in flags.pictures if "pictures" in (flags.names or ["pictures"]) else ():
            run, times = fit(source / "train", folder / source.name)
            ours, theirs = on_pictures(run, source)
            peer = "logistic regression on the same features"
            print(f"{source.name}: accuracy {ours:.4f}, {peer} {theirs:.4f}; {times}", flush=True)
        for name in (name for name in flags.names or TASKS if name != "pictures"):
            read, label, score = TASKS[name]
            train, test = read(flags.data, flags.seed)
            for split, frame in (("train", train), ("test", test)):
                frame.to_csv(folder / f"{name}-{split}.csv", index=False)
            run, times = fit(folder / f"{name}-train.csv", folder / name, "--label", label)
            found = predictions(run, folder / f"{name}-test.csv")
            metric, peer, (ours, theirs) = score(train, test, label, found)
            print(f"{name}: {metric} {ours:.4f}, {peer} {theirs:.4f}; {times}", flush=True)
    return None


if __name__ == "__main__":
    main()
