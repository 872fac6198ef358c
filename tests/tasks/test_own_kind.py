import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import glassrun
from glassrun._util.names import find, import_user_code

EXAMPLE = Path(__file__).parents[2] / "examples/segmentation.py"


def test_a_kind_in_one_file_trains_evaluates_predicts_and_exports(cli, spawn, tmp_path):
    own, run = ("--import", EXAMPLE), ("--run-dir", tmp_path / "run")
    data = ("--problem=shapes", "--data-dir", tmp_path / "data")
    cli("datagen", *own, *data)
    cli("train", *own, *data, *run, "--model=pixel_net", "--train-steps=150", "--eval-every=75")
    results = json.loads(cli("eval", *own, *run, "--json", "--checkpoint=best").stdout)
    assert results["mean_iou"] > 0.85

    example = glassrun.Run(tmp_path / "run").records()[0]
    Image.fromarray(example["image"]).save(tmp_path / "picture.png")
    line = cli("predict", *own, *run, "--input", tmp_path / "picture.png", "--format=jsonl").stdout
    mask = np.array(json.loads(line)["mask"])
    assert (mask == example["mask"]).mean() > 0.9

    cli("export", *own, *run, "--output", tmp_path / "shapes.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "shapes.onnx")
    (logits,) = session.run(["logits"], {"image": example["image"][None]})
    assert (logits[0].argmax(0) == mask).all()
    settings = json.loads(session.get_modelmeta().custom_metadata_map["glassrun"])
    assert settings["class_names"] == ["ground", "red", "blue"]

    # A run names its kind, and never imports it.
    opening = f"import glassrun; glassrun.Run({str(tmp_path / 'run')!r}).data"
    assert "import the file that defines it" in spawn("-c", opening).communicate()[1]


def test_a_kind_refuses_features_before_anything_is_written(tmp_path):
    import_user_code([str(EXAMPLE)])
    kind = find("problem", "shapes").kind

    class Uneven(glassrun.Problem):
        features = {
            "image": glassrun.Feature("uint8", (4, 4, 3)),
            "mask": glassrun.Feature("uint8"),
        }

    Uneven.kind = kind
    with pytest.raises(glassrun.GlassrunError, match="height and width"):
        glassrun.datagen(Uneven(), tmp_path)


def test_a_task_is_registered_for_a_kind_and_nothing_else():
    with pytest.raises(glassrun.GlassrunError, match="derived from Kind"):
        glassrun.register_task("segmentation")
