"""Prints the outcomes of many operations, which are the same whether or not it is held back."""

import atexit
import glob
import gzip
import io
import logging
import multiprocessing
import os
import pickle
import random
import shutil
import sqlite3
import tarfile
import tempfile
import threading
from pathlib import Path


def tree():
    for folder, folders, files in sorted(os.walk(".")):
        paths = [Path(folder, name) for name in sorted(files)]
        yield (
            folder,
            sorted(folders),
            [(p.name, p.is_file() and p.read_bytes()[:40]) for p in paths],
        )


def write(path, mode="w"):
    with open(path, mode) as file:
        file.write(f"{mode} {path}")
        return file.name


def attempt(action, *arguments):
    try:
        return action(*arguments)
    except OSError as error:
        return type(error).__name__


def listing(path):
    return sorted((each.path, each.is_dir(), each.is_symlink()) for each in os.scandir(path))


def resolved(path):
    return os.path.relpath(os.path.realpath(path))


def at_random():
    chooser = random.Random(0)
    names = ["old", "old/1", "old/2", "old/1/weights", "old/2/weights", "latest", "latest/weights"]
    names += ["made", "made/weights", "data", "data/a", "data/b", "data/../log.txt", "x", "x/y"]
    on_one = [write, lambda path: write(path, "a"), lambda path: write(path, "x"), listing]
    on_one += [os.mkdir, os.rmdir, os.remove, shutil.rmtree, os.path.exists, os.readlink]
    on_one += [lambda path: Path(path).read_text(), os.path.isdir, resolved]
    on_two = [os.rename, shutil.copy2, os.symlink]
    for area in range(40):
        os.chdir(f"areas/{area}")
        for _ in range(15):
            action = chooser.choice(on_one + on_two)
            arguments = chooser.sample(names, 2 if action in on_two else 1)
            outcome = attempt(action, *arguments)
            is_error = isinstance(outcome, str) and outcome.endswith("Error")
            print(area, action.__name__, arguments, "fails" if is_error else outcome)
        print(list(tree()))
        os.chdir("../..")


class Parting:
    def __del__(self, write=write):
        write("in_del")


if __name__ == "__main__":
    import helper

    print(helper.VALUE, os.path.exists("made"), glob.glob("made/*"))
    at_random()
    shutil.rmtree("areas")
    print(attempt(open, "made/weights"), attempt(os.rmdir, "old"), attempt(os.mkdir, "data"))
    print(attempt(write, "no/such"), attempt(os.remove, "old"), attempt(write, "data/a", "x"))
    try:
        open("made/weights")
    except OSError as error:
        print(error)

    os.makedirs("made/3")
    print(write("made/3/partial"), write("log.txt", "a"), write("latest/weights", "r+"))
    os.replace("made/3/partial", "made/3/weights")
    shutil.copytree("old", "made/copy")
    shutil.move("old/2", "made/2")
    shutil.rmtree("old/1")
    os.remove("latest")
    os.symlink("made/3", "latest")
    os.link("data/a", "linked")
    write("linked", "a")
    os.chmod("data/b", 0o600)
    os.utime("data/b", (5, 5))
    print(oct(os.stat("data/b").st_mode), Path("data/b").stat().st_mtime)
    with open("helper.py") as file:
        os.fchmod(file.fileno(), 0o400)
    print(oct(os.stat("helper.py").st_mode), os.listdir(b"made/3"))
    os.truncate("data/b", 2)

    folder = os.open("data", os.O_RDONLY)
    os.mkdir("inner", dir_fd=folder)
    os.close(os.open("inner/c", os.O_CREAT | os.O_WRONLY, dir_fd=folder))
    os.rename("b", "inner/b", src_dir_fd=folder, dst_dir_fd=folder)
    print(sorted(os.listdir(folder)), os.stat("inner/b", dir_fd=folder).st_size)

    start = os.getcwd()
    os.chdir("made/3")
    print(os.path.relpath(os.getcwd(), start), write("../../from_inside"))
    os.chdir(start)

    with tempfile.NamedTemporaryFile(dir="data") as file:
        print(os.path.exists(file.name))
    with tempfile.TemporaryDirectory() as temporary:
        write(f"{temporary}/staged")
        os.symlink(os.path.abspath("data"), f"{temporary}/data")
        Path(temporary, "data", "through_link").touch()
        shutil.move(f"{temporary}/staged", "staged")
    os.remove("staged")
    with gzip.open("log.gz", "wt") as file, tarfile.open("all.tar", "w") as archive:
        file.write("text")
        archive.add("made")
    shutil.unpack_archive("all.tar", "unpacked")
    for name in ("log.gz", "all.tar"):
        os.remove(name)
    with io.FileIO("raw", "w") as file:
        print(file.write(b"raw"), isinstance(file, io.FileIO))
    logging.basicConfig(filename="log.txt")
    logging.error("logged")
    print(pickle.loads(pickle.dumps(os.remove)) is os.remove, write(os.devnull))

    database = sqlite3.connect("results.db")
    with database:
        database.execute("insert into results values (2)")
    print(
        sqlite3.connect("file:results.db?mode=ro", uri=True)
        .execute("select * from results")
        .fetchall()
    )
    database.close()
    os.remove("results.db")

    workers = [threading.Thread(target=write, args=("by_thread",))]
    for method in ("fork", "spawn", "forkserver"):
        context = multiprocessing.get_context(method)
        workers.append(context.Process(target=write, args=("log.txt", "a")))
    for worker in workers:
        worker.start()
        worker.join()
    print(sorted(glob.glob("**/weights", recursive=True)), sorted(Path().rglob("b")))
    print(*tree(), sep="\n")
    atexit.register(write, "at_exit")
    Parting()
