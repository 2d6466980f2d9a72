"""Float32 matrix products on the CPU through oneDNN, with weights that are reordered for it once.

The two operators are private to torch. If they are missing, the model is left unchanged.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MIN_PACKED_WEIGHTS = 2**15  # For a smaller layer, a call to oneDNN costs more than it saves.


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), None)
        self.bias = None if bias is None else bias.detach().clone()

    @property
    def weight(self) -> Tensor:
        """The dense weight, for the few models that read it instead of calling the layer."""
        return self.packed_weight.to_dense()

    def forward(self, hidden_states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(hidden_states, self.packed_weight, self.bias, "none", [], "")


class PackedOutputLayer(PackedLinear):
    """The output layer, with the mean over the vocabulary subtracted from its weight and added back separately.

    Pythia's logits all lie near 800, where float32 sums lose 1e-3.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        mean_weight = weight.detach().mean(0, keepdim=True)
        super().__init__(weight - mean_weight, bias)
        self.mean_weight = mean_weight

    @property
    def weight(self) -> Tensor:
        return super().weight + self.mean_weight

    def forward(self, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states).add_(hidden_states @ self.mean_weight.T)


def is_onednn_available() -> bool:
    try:
        weight = torch.arange(6.0).view(2, 3)
        return torch.equal(PackedLinear(weight, None)(torch.eye(3)), weight.T)
    except AttributeError, RuntimeError:
        return False


def is_plain_linear(layer: nn.Module) -> bool:
    """Return whether `layer` is only a matrix product. Quantization libraries add hooks or replace `forward`."""
    is_wrapped = "forward" in vars(layer) or layer._forward_hooks or layer._forward_pre_hooks
    return type(layer) in (nn.Linear, Conv1D) and type(layer.weight) is nn.Parameter and not is_wrapped


def pack_linear_layers(model: Any) -> None:
    """Replace the model's linear layers one at a time, so that only one weight is ever held twice."""
    if model.device.type != "cpu" or model.dtype != torch.float32 or not is_onednn_available():
        return
    for name in [name for name, module in model.named_modules() if is_plain_linear(module)]:
        layer = model.get_submodule(name)
        if layer.weight.dtype == torch.float32 and layer.weight.numel() >= MIN_PACKED_WEIGHTS:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            layer_class = PackedOutputLayer if layer is model.get_output_embeddings() else PackedLinear
            model.set_submodule(name, layer_class(weight, layer.bias))
