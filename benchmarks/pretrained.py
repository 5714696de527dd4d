"""Public models with their trained weights, from the Hugging Face Hub. Each takes one tensor and gives one."""

from huggingface_hub import hf_hub_download
from models import resnet18
from safetensors.torch import load_file
from torch import Tensor, nn


class FirstOutput(nn.Module):
    def __init__(self, name: str, part: str = "") -> None:
        from transformers import AutoModel  # slow to import, and most sets do without it

        super().__init__()
        self.model = AutoModel.from_pretrained(name).get_submodule(part)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def trained_resnet18() -> nn.Module:
    """timm's weights, under the names of the plain model."""
    model, weights = resnet18(), load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    parts = {"branch.0": "conv1", "branch.1": "bn1", "branch.3": "conv2", "branch.4": "bn2"}
    parts |= {f"shortcut.{i}": f"downsample.{i}" for i in range(2)}
    layers = {"0": "conv1", "1": "bn1", str(len(model) - 1): "fc"}
    layers |= {f"{4 + i}.{ours}": f"layer{i // 2 + 1}.{i % 2}.{its}" for i in range(8) for ours, its in parts.items()}
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.bias = None
    names = (key.rpartition(".") for key in model.state_dict())
    model.load_state_dict({f"{layer}.{name}": weights[f"{layers[layer]}.{name}"] for layer, _, name in names})
    return model
