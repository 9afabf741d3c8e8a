"""Where one domain's filters live, ready to run."""

import threading

import torch
from torch import Tensor

from modulation.backbone import Backbone
from modulation.bundle import Bundle
from modulation.engines.cpu import onednn
from modulation.engines.cpu.kernels import Array
from modulation.engines.cpu.layouts import Layout
from modulation.manifest import Preprocessing


class Slot:
    """Buffers that are allocated once, and overwritten whole by each domain that moves in."""

    def __init__(self, backbone: Backbone, layout: Layout, dtype: torch.dtype) -> None:
        self.layout = layout
        self.lock = threading.Lock()  # held while a domain moves in
        self.digest: str | None = None
        self.filters: dict[str, Tensor] = {}
        self.memory: dict[str, Array] = {}  # the bytes of those filters that are packed
        self.steps: dict[str, float] = {}  # int8: the scale of each activation
        self.fine = False  # int8: whether its weights get `fine` rounding
        self.head = torch.empty(0), torch.empty(0)
        self.preprocessing: Preprocessing | None = None

        self._backbone = backbone
        widths = {name: len(channels) for name, channels in backbone.plan.norm_channels.items()}
        self._norm_channels = torch.cat(list(backbone.plan.norm_channels.values()))
        channels = len(self._norm_channels)
        self._gains, self._biases = torch.empty(channels), torch.empty(channels, dtype=dtype)
        # Views by step, [channels]. int8 multiplies its weights' step into `scales`.
        self.gains, self.scales, self.biases = (
            dict(zip(widths, vector.split(list(widths.values())), strict=True))
            for vector in (self._gains, torch.empty(channels), self._biases)
        )

    def allocate(self) -> None:
        """Give each packed filter its memory, once. Fresh pages can take longer than a switch."""
        for name, packed in self.layout.filters.items():
            if packed and name not in self.filters:
                self.filters[name] = packed.blank.clone()
                self.memory[name] = onednn.memory_of(self.filters[name])

    def take_norms_and_head(self, bundle: Bundle) -> None:
        scale, shift = bundle.folded_norms(self._backbone)
        # Channel -1 stands for no BatchNorm.
        self._gains.copy_(torch.cat([scale, torch.ones(1)])[self._norm_channels])
        self._biases.copy_(torch.cat([shift, torch.zeros(1)])[self._norm_channels])
        self.head, self.preprocessing = bundle.head_parameters(), bundle.manifest.preprocessing
