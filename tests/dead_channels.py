"""The zoo's models with planted dead channels, and the most parameters that each may have once those are cut."""

import torch
from torch import nn
from zoo import GCN, ZOO

OUTPUT_LAYERS = {
    "mlp_functional": ["d"],
    "mlp_sigmoid": ["b"],
    "lenet_hardcoded": ["f2"],
    "grouped_conv": ["5"],
    "unet": ["head"],
    "dict_outputs": ["fc", "box"],
}
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def dead(width, groups=1):
    """A fixed random half of the channels: the same for equal widths, so that residual partners agree."""
    size = width // groups
    half = torch.randperm(size, generator=torch.Generator().manual_seed(width))[: size // 2]
    return sorted(int(i) + group * size for group in range(groups) for i in half)


def _attention_rows(path, layer):
    """Two of the four heads and half of the feed-forward units. The stream under the LayerNorms stays alive."""
    head_rows = [i for i in range(48) if i % 16 // 4 in (0, 2)]
    if path == "qkv":
        return [(layer.weight, 0, head_rows)], [(layer.bias, 0, head_rows)]
    if isinstance(layer, nn.MultiheadAttention):
        return [(layer.in_proj_weight, 0, head_rows)], [(layer.in_proj_bias, 0, head_rows)]
    if path == "ff.1" or path.endswith("linear1"):
        return [(layer.weight, 0, dead(32))], [(layer.bias, 0, dead(32))]
    return [], []


def _layer_rows(layer, groups):
    """The (tensor, axis, indices) to zero in one layer: a list for its weights and a list for its biases."""
    if isinstance(layer, nn.ConvTranspose2d):
        rows = dead(layer.out_channels)
        return [(layer.weight, 1, rows)], [(layer.bias, 0, rows)]
    if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d)):
        rows = dead(layer.weight.shape[0], groups)
        weight = layer.parametrizations.weight.original0 if hasattr(layer, "parametrizations") else layer.weight
        return [(weight, 0, rows)], [(layer.bias, 0, rows)]
    if isinstance(layer, nn.Embedding):
        return [(layer.weight, 1, dead(16))], []
    if isinstance(layer, GCN):
        return [(layer.w1, 1, dead(16))], [(layer.b1, 0, dead(16))]
    weights, biases = [], []
    if isinstance(layer, (nn.RNNBase, nn.RNNCellBase)):
        for name, tensor in layer.named_parameters():
            rows = [i + 16 * gate for gate in range(len(tensor) // 16) for i in dead(16)]
            (biases if "bias" in name else weights).append((tensor, 0, rows))
    return weights, biases


def _silence_dead_norm_channels(model, inputs):
    def silence(norm, args):
        silent = args[0].transpose(0, 1).flatten(1).abs().amax(1) == 0
        norm.weight[silent] = 0
        norm.bias[silent] = 0

    hooks = [layer.register_forward_pre_hook(silence) for layer in model.modules() if isinstance(layer, BATCH_NORMS)]
    model(*inputs)
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def with_dead_channels(name, keep_bias=False):
    """Zero the incoming weights of half of every hidden layer's channels, and their biases unless keep_bias."""
    model, inputs = ZOO[name]()
    model.eval()
    for layer in model.modules():
        if isinstance(layer, BATCH_NORMS):
            layer.weight.uniform_(0.5, 1.5)
            layer.bias.normal_(0, 0.3)
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 1.5)
    for path, layer in model.named_modules():
        if path in OUTPUT_LAYERS.get(name, ["fc"]):
            continue
        if name in ("transformer_encoder", "attention_qkv"):
            weights, biases = _attention_rows(path, layer)
        else:
            weights, biases = _layer_rows(layer, groups=4 if name == "grouped_conv" else 1)
        for tensor, axis, rows in weights if keep_bias else weights + biases:
            if tensor is not None:
                tensor.index_fill_(axis, torch.tensor(rows), 0)
    if not keep_bias:
        _silence_dead_norm_channels(model, inputs)
    return model, inputs


PARAMS_WHEN_PRUNED = {
    "mlp_functional": 465,
    "mlp_sigmoid": 197,
    "shared_relu_view": 1053,
    "lenet_hardcoded": 4961,
    "resnet_inplace": 1409,
    "preact_resnet": 769,
    "densenet": 533,
    "mobilenetv2": 485,
    "squeeze_excite": 595,
    "grouped_conv": 649,
    "unet": 873,
    "tcn_weight_norm": 469,
    "lstm_last": 557,
    "lstm_hn": 557,
    "lstm_h0_2layer": 1133,
    "bilstm_2layer": 2773,
    "lstmcell_loop": 557,
    "gru": 429,
    "crnn": 921,
    "lm_tied": 846,
    "lstm_packed": 557,
    "transformer_encoder": 2517,
    "attention_qkv": 1357,
    "gcn": 145,
    "dict_outputs": 877,
    "dropout_training": 229,
}
