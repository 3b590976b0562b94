import pytest
import timm
import torch

from utils import make_blobs, make_image_blobs, make_plan, run_training
from wsl_core import InputError, load_model
from wsl_core.backbones import wrn
from wsl_core.backbones.mlp import FastDropout, PiecewiseLinearEncoding
from wsl_core.experiment.pipeline import Pipeline


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "parameter_count"),
    [("wrn_34_10", 46_160_474), ("wrn_28_2", 1_467_610), ("wrn_16_4", 2_748_890)],
)
def test_wide_resnets_are_registered_with_the_published_parameter_counts(name, parameter_count):
    assert wrn.NAME_PATTERN.fullmatch(name)
    model = timm.create_model(name, num_classes=10).to("meta")
    assert model.forward_features(torch.zeros(2, 3, 32, 32, device="meta")).shape[2:] == (8, 8)
    assert count_parameters(model) == parameter_count


def test_paper_recipe_builds_and_trains_wrn_34_10(caplog):
    engine = Pipeline(
        make_plan(data=make_image_blobs(row_count=4, class_count=10), algo="cc", recipe="paper")
    ).engine
    (net,) = engine.prediction_networks
    assert count_parameters(net) == 46_160_474
    assert not net.head.bias.any()
    engine.train_epoch()
    assert net.head.bias.any()
    assert not caplog.text


@pytest.mark.parametrize("name", ["wrn_10_1", "test_resnet", "test_vit", "mlp", "convnet"])
def test_backbones_train_on_grayscale_images(name):
    data = make_blobs(row_count=16, shape=(32, 32, 1))
    assert run_training(data, algo="cc", backbone=name, epochs=1).status == "done"


@pytest.mark.parametrize(
    ("name", "make_data", "message"),
    [
        ("wrn_30_2", make_image_blobs, "depth of 10, 16"),
        ("resnet81", make_image_blobs, "Did you mean .*resnet18"),
        ("resnet18./test_vit", make_image_blobs, "Unknown backbone"),
        ("owner/model", make_image_blobs, "give hf-hub:owner/model or local-dir:"),
        ("local-dir:.", make_image_blobs, "Give --pretrained or --freeze"),
        ("resnet18", make_blobs, "--backbone mlp"),
        ("convnet", make_blobs, "--backbone mlp"),
        ("test_vit", make_image_blobs, "fails on inputs of 3×8×8"),
    ],
)
def test_invalid_backbones_are_rejected_and_create_no_directory(name, make_data, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_training(make_data(), backbone=name, out="run")
    assert not (tmp_path / "run").exists()


def test_inputs_are_standardized_with_training_statistics():
    data = make_image_blobs()
    engine = Pipeline(make_plan(data=data, algo="cc")).engine
    state = engine.prediction_networks[0].state_dict()
    pixels = torch.tensor(data.train.inputs).flatten(0, 2) / 255
    torch.testing.assert_close(state["mean"].flatten(), pixels.mean(0))
    torch.testing.assert_close(state["deviation"].flatten(), pixels.std(0, correction=0))


def test_piecewise_linear_encoding_uses_quantiles_and_ignores_ties():
    sample = torch.stack([torch.arange(5.0) ** 3, torch.tensor([0.0, 0, 0, 0, 9])], 1)
    encoding = PiecewiseLinearEncoding(sample, 2)
    actual = encoding(torch.tensor([[4.0, 1e-6], [36, 9], [1e9, -5]])) + encoding.mean
    expected = [[[0.5, 0], [0, 0]], [[1, 0.5], [0, 1]], [[1, 1], [0, 0]]]
    torch.testing.assert_close(actual, torch.tensor(expected))
    torch.testing.assert_close(encoding(sample).mean(0), torch.zeros(2, 2))


def test_piecewise_linear_encoding_keeps_its_released_state_keys():
    saved, restored = (
        PiecewiseLinearEncoding(torch.arange(5.0)[:, None] * scale, 2) for scale in (1, 3)
    )
    assert saved.state_dict().keys() == {"starts", "slopes", "centres"}
    restored.load_state_dict(saved.state_dict())
    assert torch.equal(restored(torch.ones(1, 1)), saved(torch.ones(1, 1)))


@pytest.mark.parametrize("bins", [1, 4])
def test_mlp_noise_and_masking_apply_only_during_training(bins):
    mlp = {"bins": bins, "noise": 0.2, "masking": 0.2}
    result = run_training(algo="cc", mlp=mlp, standardise=0.5, precision="float32")
    model, test = load_model(result.folder), make_blobs().test
    probabilities = model.probabilities(test.inputs)
    assert (probabilities.argmax(1) == test.labels).mean() == result.test_accuracy > 0.9
    assert (probabilities == model.probabilities(test.inputs)).all()


@pytest.mark.parametrize(("standardise", "ratio"), [(1, 1), (0.5, 10), (0, 100)])
def test_partial_standardization_preserves_part_of_the_std_ratio(standardise, ratio):
    data = make_blobs(shape=(2,))
    data.train.inputs[:] *= (1, 100) / data.train.inputs.std(0)
    engine = Pipeline(make_plan(data=data, standardise=standardise)).engine
    scale = engine.prediction_networks[0].state_dict()["deviation"]
    stds = (engine.inputs[:] / scale).std(0, correction=0)
    assert stds[1] / stds[0] == pytest.approx(ratio, rel=1e-4)
    assert stds.square().mean() == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.99])
def test_dropout_zeroes_each_column_with_its_probability_and_preserves_the_mean(probability):
    torch.manual_seed(0)
    outputs = FastDropout(probability)(torch.ones(20_001, 4))
    assert (outputs == 0).float().mean(0).tolist() == pytest.approx([probability] * 4, abs=0.012)
    assert outputs.max() == pytest.approx(1 / (1 - probability), rel=1e-3)
    assert FastDropout(probability).eval()(outputs) is outputs
