"""The frozen network that all domains share, known by the digest of its weights."""

import hashlib
from pathlib import Path

import safetensors.torch
import timm
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from modulation.architectures import OWN, create_network, is_architecture
from modulation.errors import BackboneError
from modulation.manifest import MIN_SIDE, BackboneId, Preprocessing
from modulation.plan import NORM_FIELDS
from modulation.tracing import trace

# timm's own defaults for these names are other weights, and change between its releases.
ALIASES = {name: f"{name}.tv_in1k" for name in ("resnet18", "resnet50", "densenet121")}
TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")


class Backbone:
    """Takes over a timm network and splits off its classifier. Nothing here is ever written to."""

    def __init__(self, name: str, network: nn.Module) -> None:
        model: timm.models.ResNet = network  # type: ignore[assignment]  # timm's models share no base class
        self.config = dict(network.pretrained_cfg)  # type: ignore[arg-type]
        self.classifier: nn.Module = model.get_classifier().requires_grad_(False)
        model.reset_classifier(0)
        self.network = network.eval().requires_grad_(False)
        self.plan = trace(network)
        self.width = _feature_width(network)

        state = network.state_dict()
        self.id = BackboneId(name=name, digest=_digest(state))
        self.filters: dict[str, Tensor] = {
            conv.name: state[f"{conv.name}.weight"].view(conv.shape) for conv in self.plan.convs
        }
        # [4, channels]: a row for each of NORM_FIELDS, with all BatchNorms end to end
        self.norms = torch.tensor([[1.0], [0], [0], [1]]).repeat(1, self.plan.norms[-1].span.stop)
        self.has_norm = torch.zeros_like(self.norms, dtype=torch.bool)  # where those are the network's own
        for norm in self.plan.norms:
            for field, key in norm.keys.items():
                place = NORM_FIELDS.index(field), norm.span
                self.norms[place], self.has_norm[place] = state[key].flatten(), True
        self.absent_norms = int(self.has_norm.logical_not().sum())
        self.eps = torch.cat([torch.full((n.width,), n.eps) for n in self.plan.norms])
        # [3], in pixel levels
        self.mean = 255 * torch.tensor(self.config["mean"])
        self.std = 255 * torch.tensor(self.config["std"])

    def statistics(self, preprocessing: Preprocessing | None) -> tuple[Tensor, Tensor]:
        """A bundle's mean and std in pixel levels, [3]. Only an imported one has its own."""
        mean, std = (preprocessing.mean, preprocessing.std) if preprocessing else (None, None)
        return 255 * torch.tensor(mean) if mean else self.mean, 255 * torch.tensor(std) if std else self.std

    def normalise(self, pixels: Tensor, preprocessing: Preprocessing | None = None) -> Tensor:
        """uint8 [B, H, W, 3] to the network's input: fp32 [B, 3, H, W], channels last."""
        mean, std = (value.to(pixels.device) for value in self.statistics(preprocessing))
        return ((pixels - mean) / std).permute(0, 3, 1, 2)

    def save(self, path: Path) -> None:
        """Write a file that `load_backbone` reads with no network."""
        head = {
            f"{self.config['classifier']}.{key}": value for key, value in self.classifier.state_dict().items()
        }
        tensors = {key: value.contiguous() for key, value in (self.network.state_dict() | head).items()}
        path.write_bytes(safetensors.torch.save(tensors, {"architecture": self.id.name}))


def load_backbone(source: str) -> Backbone:
    """Load a timm name, downloading it on first use, or a file written by `Backbone.save`."""
    if source in OWN:
        raise BackboneError(f"{source} has no published weights; make some with `modserve pretrain`")
    if not (source.endswith(".safetensors") or is_architecture(source) or source.startswith(TIMM_SOURCES)):
        raise BackboneError(
            f"the backbone {source!r} is neither a timm name, such as resnet18, nor a .safetensors file "
            "from `modserve backbone` or `modserve pretrain`"
        )
    try:
        if not source.endswith(".safetensors"):
            name = ALIASES.get(source, source)
            return Backbone(name, timm.create_model(name, pretrained=True))
        with safe_open(source, "pt") as file:
            name = (file.metadata() or {}).get("architecture", "")
        if not is_architecture(name):
            raise BackboneError(f"{source} names no architecture; write the file with `modserve backbone`")
        network, state = create_network(name, head=True), safetensors.torch.load_file(source)
        if state.keys() != network.state_dict().keys():
            network.reset_classifier(0)  # type: ignore[operator]  # one from `modserve pretrain` has no head
        network.load_state_dict(state)
        return Backbone(name, network)
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise BackboneError(f"cannot load the backbone {source!r}: {cause}") from error


def _feature_width(network: nn.Module) -> int:
    """Bundles choose their own size, so a network has to run on the smallest, and on odd ones."""
    for size in (MIN_SIDE, MIN_SIDE), (MIN_SIDE + 1, MIN_SIDE + 14):
        try:
            _, width = network(torch.zeros(1, 3, *size)).shape
        except (AssertionError, RuntimeError, ValueError) as error:
            cause = f"it gives no pooled features at {size[0]} × {size[1]} px: {error}"
            raise BackboneError(
                f"a backbone must take images of any size from {MIN_SIDE} px, but {cause}"
            ) from error
    return int(width)


def _digest(state: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        if tensor.is_floating_point():
            digest.update(f"{name}{list(tensor.shape)}".encode())
            digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
