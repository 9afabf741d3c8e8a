import copy
import json

import numpy as np
import pytest
import timm
import torch
import torchvision
import tritonclient.http as triton
from timm.models._hub import save_for_hf
from torchvision import transforms

from modserve.cli import main
from modulation.bundle import read_bundle
from tests.backbones import random_backbone
from tests.server import Server, bearer
from tests.training.checkpoints.models import fine_tuned, photos, save, served, transformed
from training.checkpoints.weights import read_shapes, read_weights

LABELS = ("zebra", "ant", "猫", "moth", "bee")
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ANY_SIZE = "--resize", "32x32"


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(2)
    return fine_tuned(torchvision.models.resnet18(num_classes=len(LABELS)))


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    return save(model.state_dict(), tmp_path_factory.mktemp("checkpoint") / "best.safetensors")


@pytest.fixture
def labels(tmp_path):
    (path := tmp_path / "labels.txt").write_text("\n".join(LABELS))
    return "--labels", path


@pytest.fixture
def run(backbone, tmp_path, capsys, monkeypatch):
    """Returns the bundle, or else the one line that says why there is none."""
    monkeypatch.setattr("modulation.backbone.load_backbone", lambda _: backbone)

    def run(*arguments):
        status = main(["import", "-o", str(output := tmp_path / "bundle"), *map(str, arguments)])
        if status == 0:
            return read_bundle(output.read_bytes(), backbone)
        (line,) = capsys.readouterr().err.splitlines()
        assert not output.exists()
        return line

    return run


@torch.no_grad()
def assert_same_answers(bundle, backbone, model, transform):
    """Its network is the model to within fp16, and its preprocessing the transform to within a few levels."""
    images, logits, _ = served(bundle, backbone, photos())
    assert logits == pytest.approx(model(images).numpy(), abs=0.01)
    theirs = transformed(photos(), transform)
    assert (images - theirs).abs().mean() < 0.01
    assert logits == pytest.approx(model(theirs).numpy(), abs=0.05)
    assert np.ptp(logits, axis=0).max() > 0.25


@pytest.mark.parametrize(
    ("options", "steps", "statistics"),
    [
        (["--resize", 72, "--crop", 64], [transforms.Resize(72), transforms.CenterCrop(64)], IMAGENET),
        (
            ["--resize", "(72, 72)", "--crop", 64],
            [transforms.Resize((72, 72)), transforms.CenterCrop(64)],
            IMAGENET,
        ),
        (
            ["--resize", "48x64", "--interpolation", "bicubic", "--mean", "[0.5, 0.4, 0.5]", "--std", "0.25"],
            [transforms.Resize((48, 64), transforms.InterpolationMode.BICUBIC)],
            ((0.5, 0.4, 0.5), (0.25,) * 3),
        ),
    ],
)
def test_a_torchvision_model_answers_as_it_did_under_its_own_transforms(
    run, checkpoint, labels, model, backbone, options, steps, statistics
):
    bundle = run(checkpoint, *labels, *options)
    assert (bundle.manifest.method, bundle.manifest.labels) == ("finetune", LABELS)
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(*statistics)])
    assert_same_answers(bundle, backbone, model, transform)


@pytest.fixture(scope="module")
def timm_folder(model, tmp_path_factory):
    overlay = {"input_size": (3, 64, 64), "crop_pct": 0.88, "mean": (0.5,) * 3, "std": (0.25,) * 3}
    theirs = timm.create_model("resnet18.a1_in1k", num_classes=len(LABELS), pretrained_cfg_overlay=overlay)
    theirs.load_state_dict(model.state_dict())
    folder = tmp_path_factory.mktemp("timm")
    save_for_hf(theirs, folder, {"label_names": LABELS}, safe_serialization=True)
    return folder


def test_a_timm_folder_needs_no_options_and_answers_the_same_through_v2(
    run, timm_folder, backbone, backbone_file, tmp_path
):
    bundle = run(timm_folder)
    theirs = timm.create_model(f"local-dir:{timm_folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    assert (bundle.manifest.labels, bundle.manifest.preprocessing.interpolation) == (LABELS, "bicubic")
    assert_same_answers(bundle, backbone, theirs, transform)

    images = transformed(photos(), transform)
    tensor = triton.InferInput("input__0", [*images.shape], "FP32").set_data_from_numpy(images.numpy())
    with Server(tmp_path, backbone_file, "--precision", "fp32") as server:
        server.push("moved", (tmp_path / "bundle").read_bytes())
        with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
            result = client.infer("moved", [tensor], headers=bearer(server.admin_key))
    assert result.as_numpy("logits") == pytest.approx(theirs(images).detach().numpy(), abs=0.01)


def renamed(state, head="fc.", body=""):
    return {(head + n[3:] if n.startswith("fc.") else body + n): x for n, x in state.items()}


@pytest.mark.parametrize(
    "names",
    [
        {"head": "module.fc.", "body": "module."},
        {"head": "model._orig_mod.fc.1.", "body": "model._orig_mod."},
        {"head": "classifier.", "body": "backbone."},
    ],
)
def test_wrappers_and_a_head_of_another_name_change_nothing(model, backbone, tmp_path, names):
    path = save(renamed(state := model.state_dict(), **names), tmp_path / "file")
    weights = read_weights(path, read_shapes(path), backbone)
    assert all(torch.equal(x, state[name]) for name, x in weights.state.items())
    assert torch.equal(weights.weight, state["fc.weight"])
    assert torch.equal(weights.bias, state["fc.bias"])


def test_a_head_may_be_a_convolution_as_in_timms_dla_and_dpn(model, backbone, tmp_path):
    state = model.state_dict()
    path = save(state | {"fc.weight": state["fc.weight"][:, :, None, None]}, tmp_path / "file")
    assert torch.equal(read_weights(path, read_shapes(path), backbone).weight, state["fc.weight"])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("mobilenetv2_100", "mobilenet_v2"), ("efficientnet_b0",) * 2, ("convnext_tiny",) * 2],
)
@torch.no_grad()
def test_torchvisions_names_for_a_network_are_translated(ours, theirs, tmp_path):
    other, backbone = fine_tuned(torchvision.models.get_model(theirs, num_classes=3)), random_backbone(ours)
    path = save(other.state_dict(), tmp_path / "file", "module.")
    state, weight, bias = read_weights(path, read_shapes(path), backbone)
    backbone.network.load_state_dict(state)
    images = torch.randn(1, 3, 32, 32).double()  # a deep random network amplifies fp32's rounding
    logits = backbone.network.double()(images) @ weight.double().T + bias
    torch.testing.assert_close(logits, other.double()(images), atol=1e-5, rtol=1e-5)


def test_of_two_networks_in_a_file_the_user_chooses(run, model, labels, tmp_path):
    state = {name: x.half() for name, x in model.state_dict().items() if x.is_floating_point()}
    average = state | {"fc.bias": torch.ones(5)}
    path = save(
        renamed(state, "model.fc.", "model.") | renamed(average, "ema.fc.", "ema."), tmp_path / "file"
    )
    assert "--prefix 'ema.' or 'model.'" in run(path, *labels, *ANY_SIZE)
    assert run(path, *labels, *ANY_SIZE, "--prefix", "ema.").head_parameters()[1].tolist() == [1] * 5


@torch.no_grad()
def test_sigmoid_heads_keep_their_scores(run, model, checkpoint, labels, backbone, tmp_path):
    images, _, scores = served(run(checkpoint, *labels, *ANY_SIZE, "--multi-label"), backbone, photos())
    assert scores == pytest.approx(model(images).sigmoid().numpy(), abs=0.005)

    state = model.state_dict()
    path = save(state | {name: state[name][:1] for name in ("fc.weight", "fc.bias")}, tmp_path / "binary")
    labels[1].write_text("good\nbad")
    assert served(run(path, *labels, *ANY_SIZE), backbone, photos())[2][:, 1] == pytest.approx(scores[:, 0])


def test_a_pickle_is_never_opened(run, labels, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    for zipped in (True, False):
        torch.save(Trap(), path := tmp_path / "model.safetensors", _use_new_zipfile_serialization=zipped)
        assert "is a pickle" in run(path, *labels, *ANY_SIZE)
    assert not (tmp_path / "opened").exists()


def test_another_architecture_is_named(run, labels, tmp_path):
    with torch.device("meta"):
        state = torchvision.models.resnet34(
            num_classes=5
        ).state_dict()  # which has all of ResNet-18's tensors
    path = save(
        {n: torch.zeros(x.shape, dtype=torch.half) for n, x in state.items()}, tmp_path / "file", "module."
    )
    assert "is a resnet34, but the backbone is a resnet18" in run(path, *labels, *ANY_SIZE)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"conv1.weight": torch.zeros(64, 1, 7, 7)}, "conv1.weight is [64, 1, 7, 7], not [64, 3, 7, 7]"),
        ({"fc.weight": None, "fc.bias": None}, "with no head"),
        ({"fc.2.weight": torch.zeros(5, 5)}, "has more than a resnet18 and a linear layer"),
        ({"fc.bias": torch.full((5,), torch.nan)}, "non-finite weights in fc.bias"),
    ],
)
def test_weights_that_do_not_fit_are_refused_with_the_cause(
    run, model, labels, tmp_path, monkeypatch, changes, cause
):
    monkeypatch.setattr("training.checkpoints.weights.COMMON", ["resnet34"])  # the others take a second
    state = {name: x for name, x in (model.state_dict() | changes).items() if x is not None}
    assert cause in run(save(state, tmp_path / "file"), *labels, *ANY_SIZE)


@torch.no_grad()
def test_weights_that_a_bundle_would_round_away_are_refused(run, model, labels, tmp_path):
    shrunk = copy.deepcopy(model)
    for tensor, factor in (
        (shrunk.conv1.weight, 1e-5),
        (shrunk.bn1.running_mean, 1e-5),
        (shrunk.bn1.weight, 1e5),
    ):
        tensor.mul_(factor)
    assert "off, since its weights" in run(save(shrunk.state_dict(), tmp_path / "file"), *labels, *ANY_SIZE)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architecture": "resnetblur18"}, "is a resnetblur18, but the backbone is a resnet18"),
        ({"model_args": {"output_stride": 8, "drop_rate": 0.1}}, "with {'output_stride': 8}"),
        ({"global_pool": "max", "model_args": None}, "with {'global_pool': 'max'}"),
        ({"label_names": None}, "--labels FILE"),
        ({"label_names": ["a", "b"]}, "has 2 labels, and the checkpoint has 5 classes"),
        ({"label_names": [*"abcda"]}, "'a' names two classes"),
        ({"pretrained_cfg": {"interpolation": "lanczos"}}, "interpolation"),
        ({"pretrained_cfg": {"input_size": [1, 28, 28]}}, "input_size"),
    ],
)
def test_a_config_that_would_change_the_answers_is_refused(run, timm_folder, tmp_path, change, cause):
    config = json.loads((timm_folder / "config.json").read_text()) | change
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    assert cause in run(timm_folder, "--config", path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "say how the model's images were resized"),
        (["--resize", 64], "--resize 64x64"),
        (["--resize", 64, "--crop", 72], "crop_fraction"),
        ([*ANY_SIZE, "--mean", "124,116,104"], "divide them by 255"),
    ],
)
def test_preprocessing_is_never_guessed(run, checkpoint, labels, options, cause):
    assert cause in run(checkpoint, *labels, *options)


def test_another_programs_config_beside_the_weights_is_passed_over(run, checkpoint, labels, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(checkpoint)
    (tmp_path / "config.json").write_text('{"epochs": 3}')
    assert run(tmp_path, *labels, *ANY_SIZE).manifest.labels == LABELS


def test_labels_survive_being_loaded_and_saved_again_by_timm(run, timm_folder, tmp_path):
    save_for_hf(timm.create_model(f"local-dir:{timm_folder}"), tmp_path / "again", safe_serialization=True)
    assert run(timm_folder, "--config", tmp_path / "again/config.json").manifest.labels == LABELS


def test_the_checkpoint_is_not_overwritten(run, checkpoint, labels):
    assert "would destroy an input" in run(checkpoint, *labels, *ANY_SIZE, "-o", checkpoint)
