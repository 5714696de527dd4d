"""Small models, written the ways that users write them.

ZOO[name]() gives (model, example inputs), and DYN[name] the free axes of each input.
make_inputs(name, batch, length) gives inputs of other sizes.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

ZOO, DYN, INPUTS = {}, {}, {}


def register(name, inputs, free_axes):
    def decorate(cls):
        def build():
            torch.manual_seed(0)
            return cls(), inputs(3, 7)

        ZOO[name], DYN[name], INPUTS[name] = build, free_axes, inputs
        return cls

    return decorate


def make_inputs(name, batch, length):
    return INPUTS[name](batch, length)


def image_model(name, side=16):
    return register(name, lambda batch, length: (torch.randn(batch, 3, side, side),), ({0: "B"},))


def sequence_model(name):
    return register(name, lambda batch, length: (torch.randn(batch, length, 6),), ({0: "B", 1: "T"},))


def conv_block(inputs, outputs, kernel=3, groups=1, act=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), act(inplace=True))


@register("mlp_functional", lambda batch, length: (torch.randn(batch, 6),), ({0: "B"},))
class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(6, 32)
        self.b = nn.Linear(32, 24)
        self.c = nn.Linear(24, 16)
        self.d = nn.Linear(16, 5)

    def forward(self, x):
        return F.log_softmax(self.d(torch.tanh(self.c(self.b(F.relu(self.a(x)))))), dim=1)


@register("mlp_sigmoid", lambda batch, length: (torch.randn(batch, 6),), ({0: "B"},))
class SigmoidMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(6, 32)
        self.b = nn.Linear(32, 5)

    def forward(self, x):
        return self.b(self.a(x).sigmoid())


@image_model("shared_relu_view")
class SharedReLU(nn.Module):
    def __init__(self):
        super().__init__()
        self.c1 = nn.Conv2d(3, 8, 3, padding=1)
        self.c2 = nn.Conv2d(8, 16, 3, padding=1)
        self.relu = nn.ReLU(inplace=True)
        self.pool = nn.MaxPool2d(2)
        self.fc = nn.Linear(16 * 4 * 4, 5)

    def forward(self, x):
        x = self.pool(self.relu(self.c1(x)))
        x = self.pool(self.relu(self.c2(x)))
        return self.fc(x.view(x.size(0), -1))


@image_model("lenet_hardcoded", 32)
class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.c1 = nn.Conv2d(3, 6, 5)
        self.c2 = nn.Conv2d(6, 16, 5)
        self.f1 = nn.Linear(16 * 5 * 5, 40)
        self.f2 = nn.Linear(40, 5)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.c1(x)), 2)
        x = F.max_pool2d(F.relu(self.c2(x)), 2)
        return self.f2(F.relu(self.f1(x.view(-1, 16 * 5 * 5))))


class BasicBlock(nn.Module):
    def __init__(self, i, o, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(i, o, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(o)
        self.conv2 = nn.Conv2d(o, o, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(o)
        self.relu = nn.ReLU(True)
        self.downsample = (
            nn.Sequential(nn.Conv2d(i, o, 1, stride, bias=False), nn.BatchNorm2d(o)) if stride != 1 else None
        )

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


@image_model("resnet_inplace")
class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = conv_block(3, 8)
        self.l1 = BasicBlock(8, 8, 1)
        self.l2 = BasicBlock(8, 16, 2)
        self.fc = nn.Linear(16, 5)

    def forward(self, x):
        return self.fc(torch.flatten(F.adaptive_avg_pool2d(self.l2(self.l1(self.stem(x))), 1), 1))


class PreActBlock(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.b1 = nn.BatchNorm2d(c)
        self.c1 = nn.Conv2d(c, c, 3, 1, 1)
        self.b2 = nn.BatchNorm2d(c)
        self.c2 = nn.Conv2d(c, c, 3, 1, 1)

    def forward(self, x):
        return x + self.c2(F.relu(self.b2(self.c1(F.relu(self.b1(x))))))


@image_model("preact_resnet")
class PreActResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3)
        self.body = nn.Sequential(PreActBlock(8), PreActBlock(8))
        self.bn = nn.BatchNorm2d(8)
        self.fc = nn.Linear(8, 5)

    def forward(self, x):
        return self.fc(F.relu(self.bn(self.body(self.stem(x)))).mean((2, 3)))


@image_model("densenet")
class DenseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3)
        self.fc = nn.Linear(20, 5)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(8 + 4 * i), nn.ReLU(), nn.Conv2d(8 + 4 * i, 4, 3, padding=1)) for i in range(3)
        )

    def forward(self, x):
        features = [self.stem(x)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return self.fc(torch.cat(features, 1).mean((2, 3)))


@image_model("mobilenetv2")
class MobileNetV2(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = conv_block(3, 8)
        self.fc = nn.Linear(8, 5)
        self.blk = nn.Sequential(
            conv_block(8, 32, 1, act=nn.ReLU6),
            conv_block(32, 32, groups=32, act=nn.ReLU6),
            nn.Conv2d(32, 8, 1, bias=False),
            nn.BatchNorm2d(8),
        )

    def forward(self, x):
        x = self.stem(x)
        return self.fc((x + self.blk(x)).mean([2, 3]))


@image_model("squeeze_excite")
class SqueezeExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = conv_block(3, 16, act=nn.SiLU)
        self.out = conv_block(16, 8)
        self.fc = nn.Linear(8, 5)
        self.se = nn.Sequential(nn.Linear(16, 4), nn.ReLU(), nn.Linear(4, 16), nn.Sigmoid())

    def forward(self, x):
        x = self.stem(x)
        b, c, _, _ = x.size()
        y = self.se(F.adaptive_avg_pool2d(x, 1).view(b, c)).view(b, c, 1, 1)
        return self.fc(self.out(x * y.expand_as(x)).mean((2, 3)))


@image_model("grouped_conv")
class GroupedConv(nn.Sequential):
    def __init__(self):
        super().__init__(
            conv_block(3, 16),
            conv_block(16, 32, groups=4),
            conv_block(32, 8, 1),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(8, 5),
        )


@image_model("unet")
class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.e1 = conv_block(3, 8)
        self.e2 = conv_block(8, 16)
        self.up = nn.ConvTranspose2d(16, 8, 2, 2)
        self.d = conv_block(16, 8)
        self.head = nn.Conv2d(8, 5, 1)

    def forward(self, x):
        a = self.e1(x)
        return self.head(self.d(torch.cat([self.up(self.e2(F.max_pool2d(a, 2))), a], dim=1)))


@sequence_model("tcn_weight_norm")
class TCN(nn.Module):
    def __init__(self):
        super().__init__()
        wn = nn.utils.parametrizations.weight_norm
        self.c1 = wn(nn.Conv1d(6, 16, 3, padding=2))
        self.c2 = wn(nn.Conv1d(16, 16, 3, padding=4, dilation=2))
        self.down = nn.Conv1d(6, 16, 1)
        self.fc = nn.Linear(16, 5)

    def forward(self, x):
        x = x.transpose(1, 2)
        y = F.relu(self.c1(x)[:, :, :-2].contiguous())
        y = F.relu(self.c2(y)[:, :, :-4])
        return self.fc(F.relu(y + self.down(x))[:, :, -1])


@sequence_model("lstm_last")
class LastStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 16, batch_first=True)
        self.fc = nn.Linear(16, 5)

    def forward(self, x):
        out, _ = self.lstm(x)
        return self.fc(out[:, -1])


@sequence_model("lstm_hn")
class FinalState(LastStep):
    def forward(self, x):
        _, (h_n, _) = self.lstm(x)
        return self.fc(h_n[-1])


@sequence_model("lstm_h0_2layer")
class ExplicitState(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden_size = 16
        self.num_layers = 2
        self.lstm = nn.LSTM(6, 16, 2, batch_first=True, dropout=0.2)
        self.fc = nn.Linear(16, 5)

    def forward(self, x):
        h0 = torch.zeros(self.num_layers, x.size(0), self.hidden_size).to(x.device)
        c0 = torch.zeros(self.num_layers, x.size(0), self.hidden_size).to(x.device)
        return self.fc(self.lstm(x, (h0, c0))[0][:, -1, :])


@sequence_model("bilstm_2layer")
class Bidirectional(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 16, 2, batch_first=True, bidirectional=True)
        self.fc = nn.Linear(32, 5)

    def forward(self, x):
        return self.fc(self.lstm(x)[0].mean(1))


@sequence_model("lstmcell_loop")
class CellLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(6, 16)
        self.fc = nn.Linear(16, 5)

    def forward(self, x):
        h = x.new_zeros(x.size(0), self.cell.hidden_size)
        c = torch.zeros_like(h)
        for t in range(x.size(1)):
            h, c = self.cell(x[:, t], (h, c))
        return self.fc(h)


@sequence_model("gru")
class GRUModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(6, 16, batch_first=True)
        self.fc = nn.Linear(16, 5)

    def forward(self, x):
        return self.fc(self.gru(x)[1].squeeze(0))


@register("crnn", lambda batch, length: (torch.randn(batch, 1, 8, length),), ({0: "B", 3: "T"},))
class CRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(conv_block(1, 8), nn.MaxPool2d((2, 1)))
        self.rnn = nn.LSTM(32, 16)
        self.fc = nn.Linear(16, 5)

    def forward(self, x):
        f = self.cnn(x)
        b, c, h, w = f.shape
        return self.fc(self.rnn(f.permute(3, 0, 1, 2).reshape(w, b, c * h))[0])


@register("lm_tied", lambda batch, length: (torch.randint(0, 30, (batch, length)),), ({0: "B", 1: "T"},))
class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(30, 16)
        self.lstm = nn.LSTM(16, 16, batch_first=True)
        self.fc = nn.Linear(16, 30)
        self.fc.weight = self.emb.weight

    def forward(self, x):
        return self.fc(self.lstm(self.emb(x))[0])


@register(
    "lstm_packed",
    lambda batch, length: (
        torch.randn(batch, length, 6),
        torch.cat([torch.tensor([length]), torch.randint(1, length + 1, (batch - 1,))]),
    ),
    ({0: "B", 1: "T"}, {0: "B"}),
)
class Packed(LastStep):
    def forward(self, x, lengths):
        out, _ = self.lstm(pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False))
        out, _ = pad_packed_sequence(out, batch_first=True)
        return self.fc(out.sum(1) / lengths[:, None])


@sequence_model("transformer_encoder")
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(6, 16)
        self.fc = nn.Linear(16, 5)
        self.enc = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), 2)

    def forward(self, x):
        return self.fc(self.enc(self.inp(x)).mean(1))


@sequence_model("attention_qkv")
class FusedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads = 4
        self.inp = nn.Linear(6, 16)
        self.ln = nn.LayerNorm(16)
        self.qkv = nn.Linear(16, 48)
        self.proj = nn.Linear(16, 16)
        self.ff = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.fc = nn.Linear(16, 5)

    def forward(self, x):
        x = self.inp(x)
        batch, length, width = x.shape
        q, k, v = (
            t.view(batch, length, self.num_heads, width // self.num_heads).transpose(1, 2)
            for t in self.qkv(self.ln(x)).chunk(3, dim=-1)
        )
        a = (q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))).softmax(-1)
        x = x + self.proj((a @ v).transpose(1, 2).reshape(batch, length, width))
        return self.fc((x + self.ff(x)).mean(1))


@register(
    "gcn", lambda batch, length: (torch.randn(length, 6), torch.rand(length, length)), ({0: "T"}, {0: "T", 1: "T"})
)
class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1 = nn.Parameter(torch.randn(6, 16) / 3)
        self.b1 = nn.Parameter(torch.randn(16) / 3)
        self.l2 = nn.Linear(16, 12)
        self.fc = nn.Linear(12, 5)

    def forward(self, x, adj):
        return self.fc(F.relu(adj @ self.l2(F.relu(adj @ (x @ self.w1) + self.b1))))


@image_model("dict_outputs")
class DictOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv_block(3, 8), conv_block(8, 16))
        self.fc = nn.Linear(16, 5)
        self.box = nn.Linear(16, 4)

    def forward(self, x):
        f = self.body(x).mean((2, 3))
        return {"logits": self.fc(f), "aux": (self.box(f), f)}


@register("dropout_training", lambda batch, length: (torch.randn(batch, 6),), ({0: "B"},))
class TrainingNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(6, 32)
        self.bn = nn.BatchNorm1d(32)
        self.fc = nn.Linear(32, 5)

    def forward(self, x):
        if self.training:
            x = x + 0.1 * torch.randn_like(x)
        return self.fc(F.dropout(F.relu(self.bn(self.a(x))), 0.5, training=self.training))
