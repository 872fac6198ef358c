import dataclasses
import json

import numpy as np
import pytest
import torch
from torch.nn import functional

import glassrun
from glassrun import BatchContext, Classification, DataInfo, Feature, GlassrunError
from glassrun._recipes.images import augment
from glassrun._recipes.images.convnet import ConvNet, ConvNetHParams
from glassrun._recipes.images.networks import Whitening
from glassrun._recipes.images.winograd import winograd_conv

CLASSIC = {"network": "classic", "crop": 0.75, "brightness": 63, "contrast": 0.8}


def recipe(shape, **hparams):
    data = DataInfo(
        name="pictures",
        features={"image": Feature("uint8", shape), "label": Feature("int64")},
        kind=Classification("image", "label", 3),
        assets=None,
        sizes={},
        input_shape=shape,
        mean=(128.0,),
        std=(64.0,),
    )
    return ConvNet(ConvNetHParams(**{"widths": (8, 8, 8), **hparams}), data)


def pictures(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def augmented(convnet, images, seed=0, epoch=0):
    rows = torch.arange(len(images))
    context = BatchContext(torch.Generator().manual_seed(seed), rows, torch.full_like(rows, epoch))
    return convnet.transform({"image": images}, context)["image"]


@pytest.mark.parametrize("side", range(1, 9))
def test_winograd_gives_the_values_and_gradients_of_a_convolution(side):
    torch.manual_seed(side)
    maps, filters = torch.randn(2, 5, side, side), torch.randn(4, 5, 3, 3)
    weights, inputs = (
        torch.randn(2, 4, side, side),
        (maps.requires_grad_(), filters.requires_grad_()),
    )
    ours, direct = (
        (result, *torch.autograd.grad(result, inputs, weights))
        for result in (winograd_conv(*inputs), functional.conv2d(*inputs, padding=1))
    )
    torch.testing.assert_close(ours, direct, atol=1e-4, rtol=0)


@pytest.mark.parametrize("hparams", [{"scales": (0.5,), "views": 6}, CLASSIC])
@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 3, 1), (9, 9), (17, 40, 5), (32, 32, 3)])
def test_any_size_and_number_of_channels_trains_and_predicts(shape, hparams):
    convnet, images = recipe(shape, flip=True, **hparams), pictures(4, *shape)
    model = convnet.build()
    model(augmented(convnet, images)).sum().backward()
    assert all(one.grad.isfinite().all() for one in model.parameters() if one.requires_grad)
    assert model.eval()(images).shape == (4, 3)


def test_any_kind_with_classes_gets_a_logit_for_each():
    convnet = recipe((8, 8, 3))
    data = dataclasses.replace(convnet.data, kind=glassrun.MultiLabel("image", "label", "ab"))
    assert ConvNet(convnet.hparams, data).build()(pictures(4, 8, 8, 3)).shape == (4, 2)


def test_whitened_patches_are_uncorrelated_with_unit_variance():
    torch.manual_seed(0)
    maps = functional.avg_pool2d(torch.randn(50, 2, 12, 12), 2, stride=1) * 5
    whiten = Whitening(2, 2)
    whiten.fit(maps)
    components = whiten(maps)[:, :8].transpose(0, 1).flatten(1)
    torch.testing.assert_close(components.cov(), torch.eye(8), atol=0.02, rtol=0)


def test_augmentation_depends_on_the_context_alone():
    convnet, images = recipe((8, 8, 3), flip=True, **CLASSIC), pictures(16, 8, 8, 3)
    before = torch.get_rng_state()
    assert torch.equal(augmented(convnet, images), augmented(convnet, images))
    assert not torch.equal(augmented(convnet, images), augmented(convnet, images, seed=1))
    assert torch.equal(torch.get_rng_state(), before)


def test_shifts_are_every_window_of_the_reflected_image():
    image = pictures(1, 6, 7, 2)
    padded = np.pad(image[0].numpy(), ((1, 1), (1, 1), (0, 0)), mode="reflect")
    windows = {padded[y : y + 6, x : x + 7].tobytes() for y in range(3) for x in range(3)}
    shifted = augmented(recipe((6, 7, 2), shift=1), image.repeat(200, 1, 1, 1))
    assert {one.numpy().tobytes() for one in shifted} == windows


def test_each_image_is_mirrored_in_every_other_epoch():
    convnet, images = recipe((4, 4, 1), flip=True, shift=0), pictures(200, 4, 4, 1)
    first, second = (augmented(convnet, images, epoch=epoch) for epoch in (0, 1))
    assert torch.equal(first, second.flip(2))
    assert 80 < (first == images).flatten(1).all(1).sum() < 120


def test_photos_are_cropped_and_mirrored_as_small_pictures_are(monkeypatch):
    images = torch.randint(256, (9, 80, 90, 3), dtype=torch.uint8)

    def changed():
        drawn = BatchContext(torch.Generator().manual_seed(0), torch.arange(9), torch.arange(9))
        return augment.alternating_flip(augment.random_crop(images, drawn, (64, 70), 0), drawn)

    one_by_one = changed()
    monkeypatch.setattr(augment, "_one_by_one", lambda images: False)
    assert torch.equal(one_by_one, changed())


def test_only_the_first_epochs_are_shrunk():
    convnet, images = recipe((32, 32, 3), scales=(0.5, 0.75)), pictures(2, 32, 32, 3)
    assert [augmented(convnet, images, epoch=one).shape[1] for one in range(3)] == [16, 24, 32]


@pytest.mark.parametrize(("views", "symmetric"), [(1, False), (2, True)])
def test_two_views_score_an_image_and_its_mirror_alike(views, symmetric):
    model, images = recipe((12, 12, 3), views=views).build().eval(), pictures(3, 12, 12, 3)
    assert torch.equal(model(images), model(images.flip(2))) == symmetric


@pytest.mark.parametrize("hparams", [{"views": 6, "widths": (64,)}, CLASSIC])
def test_the_network_exports_for_any_batch_size(hparams):
    model, images = recipe((8, 8, 3), **hparams).build().eval(), pictures(5, 8, 8, 3)
    batch = torch.export.Dim("batch")
    program = torch.export.export(model, (images[:2],), dynamic_shapes=({0: batch},))
    torch.testing.assert_close(program.module()(images), model(images))


@pytest.mark.parametrize(
    ("shape", "hparams", "message"),
    [
        ((12,), {}, r"shape \[12\]. The model mlp"),
        ((8, 8, 3), {"views": 3}, "1, 2 or 6"),
        ((8, 8, 3), {"scales": (0.1,)}, "'scales'"),
        ((8, 8, 3), {"widths": ()}, "'widths'"),
        ((8, 8, 3), {"crop": 0.75}, "network=classic"),
        ((8, 8, 3), {"network": "classic", "views": 2}, "network=whitened"),
    ],
)
def test_unusable_data_and_hparams_are_refused(shape, hparams, message):
    with pytest.raises(GlassrunError, match=message):
        recipe(shape, **hparams)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("convnet_quick", "shift=0,widths=[16,64],scales=[0.75]"),
        ("convnet_94", "shift=0,widths=[16,64],scales=[0.75],views=1"),
        ("convnet_classic", "widths=[16],learning_rate=3"),
    ],
)
@pytest.mark.slow
def test_each_set_learns_digits_from_the_command_line(cli, tmp_path, name, overrides):
    data, run = ("--problem", "digits", "--data-dir", tmp_path), ("--run-dir", tmp_path / "run")
    cli("datagen", *data)
    hparams = ("--hparams", f"{overrides},flip=false,batch_size=64,train_steps=100")
    cli(
        "train",
        *data,
        *run,
        "--model",
        "convnet",
        "--hparams-set",
        name,
        *hparams,
        "--eval-every=0",
    )
    assert json.loads(cli("eval", *run, "--json").stdout)["accuracy"] > 0.6
    if name != "convnet_classic":
        fitted = glassrun.Run(tmp_path / "run").load().whiten.filters
        assert not torch.equal(fitted, Whitening(1, 2).filters)
