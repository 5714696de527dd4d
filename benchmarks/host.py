"""Microseconds a call from Python, on one thread: sentei beside ONNX Runtime, OpenCV, OpenVINO and PyTorch.

python benchmarks/host.py [core | more | breadth | ordering] [--only TEXT]
"""

import argparse
import statistics
from functools import partial

import models
import torch
from limits import least_time, peak_macs
from peers import NAMES, compare
from pretrained import FirstOutput, trained_resnet18
from timing import micros, print_header, print_row
from torch import nn

import sentei
from sentei.graph.rewrite import rewrite


def recurrent(kind, steps, batch, features, hidden, **options):
    notes = "".join(f", {name}={value}" for name, value in options.items())
    name = f"{kind.__name__} {steps}×{batch}×{features} → {hidden}{notes}"
    return name, partial(models.Sequence, kind, features, hidden, **options), (steps, batch, features)


def top(count, rows, size):
    return f"top {count} of {rows}×{size}", partial(models.Applied, lambda x: x.topk(count)[0]), (rows, size)


LSTM, GRU = partial(recurrent, nn.LSTM), partial(recurrent, nn.GRU)
KEYWORDS = partial(models.separable, 1, [64] * 5, [1] * 4, 12)
MOBILENET = partial(
    models.separable, 3, [8, 16, 32, 32, 64, 64, 128, 128, 128, 256, 256], [1, 2, 1, 2, 1, 2, 1, 1, 2, 1], 2
)
MINILM = partial(FirstOutput, "sentence-transformers/all-MiniLM-L6-v2")

# (name, how to build the model, the input or its shape). A recurrent case is steps × batch × features → units.
SETS = {
    "core": [
        LSTM(1, 1, 16, 32),
        LSTM(1, 1, 64, 128),
        LSTM(100, 1, 8, 19),
        LSTM(100, 1, 40, 64),
        LSTM(100, 1, 128, 128),
        LSTM(100, 1, 256, 256),
        LSTM(50, 1, 512, 512),
        LSTM(100, 16, 64, 128),
        LSTM(50, 64, 128, 256),
        ("MLP 196-43-21-10, batch 1", partial(models.mlp, 196, 43, 21, 10), (1, 196)),
        ("MLP 196-43-21-10, batch 256", partial(models.mlp, 196, 43, 21, 10), (256, 196)),
        ("CNN 11/23/37, 28×28", partial(models.cnn, 11, 23, 37), (1, 1, 28, 28)),
    ],
    "more": [
        GRU(100, 1, 8, 19),
        GRU(100, 1, 40, 64),
        GRU(100, 1, 256, 256),
        GRU(100, 16, 64, 128),
        ("depthwise keyword spotter, 49×10", KEYWORDS, (1, 1, 49, 10)),
        ("MobileNet at a quarter width, 96×96", MOBILENET, (1, 3, 96, 96)),
        ("transformer 2×64, 50 steps", partial(models.transformer, 16, 64, 4, 2), (1, 50, 16)),
    ],
    "breadth": [
        LSTM(10_000, 1, 3, 7),
        LSTM(1, 4096, 13, 53),
        LSTM(37, 3, 29, 101),
        LSTM(61, 7, 17, 47, num_layers=3),
        LSTM(200, 1, 23, 89, num_layers=2, bidirectional=True),
        GRU(10_000, 2, 5, 31),
        GRU(43, 129, 11, 59, bidirectional=True),
        GRU(1, 1, 67, 211, num_layers=2),
        ("MLP 7-13-1, batch 4,096", partial(models.mlp, 7, 13, 1), (4096, 7)),
        ("MLP 787-509-251-10, batch 1", partial(models.mlp, 787, 509, 251, 10), (1, 787)),
        ("MLP 787-509-251-10, batch 5", partial(models.mlp, 787, 509, 251, 10), (5, 787)),
        ("MLP 787-509-251-10, batch 1,024", partial(models.mlp, 787, 509, 251, 10), (1024, 787)),
        ("CNN 5/7/13, 28×28, batch 512", partial(models.cnn, 5, 7, 13), (512, 1, 28, 28)),
        ("CNN 32/64/128, 96×96", partial(models.cnn, 32, 64, 128), (1, 1, 96, 96)),
        ("transposed convolution last, 64×64", partial(models.upsampler, 3, 24), (1, 3, 64, 64)),
        ("1-D CNN 4×29, 101 steps", partial(models.temporal, 6, 29, 4), (1, 6, 101)),
        ("1-D CNN 4×64, 10,000 steps", partial(models.temporal, 40, 64, 4), (1, 40, 10_000)),
        ("depthwise keyword spotter, batch 64", KEYWORDS, (64, 1, 49, 10)),
        ("MobileNet at a quarter width, 224×224", MOBILENET, (1, 3, 224, 224)),
        ("transformer 2×48, 7 steps", partial(models.transformer, 6, 48, 3, 2), (1, 7, 6)),
        ("transformer 4×128, 509 steps", partial(models.transformer, 40, 128, 4, 4), (1, 509, 40)),
        ("transformer 2×64, 31 steps, batch 64", partial(models.transformer, 16, 64, 4, 2), (64, 31, 16)),
        ("speaker encoder, 160 frames", models.SpeakerEncoder, (1, 160, 40)),
    ],
    "pretrained": [
        ("ResNet-18, 224×224", trained_resnet18, (1, 3, 224, 224)),
        ("ResNet-50, 224×224", partial(FirstOutput, "microsoft/resnet-50"), (1, 3, 224, 224)),
        ("DINOv2 small, 224×224", partial(FirstOutput, "facebook/dinov2-small"), (1, 3, 224, 224)),
        ("MiniLM-L6, 12 tokens", MINILM, torch.arange(2000, 2012)[None]),
        ("MiniLM-L6, 128 tokens", MINILM, torch.arange(2000, 2128)[None]),
        ("Whisper tiny's encoder, 30 s", partial(FirstOutput, "openai/whisper-tiny", "encoder"), (1, 80, 3000)),
        ("wav2vec 2.0 base, 1 s", partial(FirstOutput, "facebook/wav2vec2-base-960h"), (1, 16_000)),
    ],
    "ordering": [
        top(5, 64, 1000),
        top(2, 500, 8),
        top(50, 1, 50_000),
        top(300, 1, 8400),
        ("sort 4×5003", partial(models.Applied, lambda x: x.sort()[0]), (4, 5003)),
        ("sort 1000×9", partial(models.Applied, lambda x: x.sort()[0]), (1000, 9)),
        ("scatter_add of 8000×32 into 1000 rows", partial(models.neighbour_sums, 8000, 1000), (8000, 32)),
        ("cumsum 8×5000", partial(models.Applied, lambda x: x.cumsum(1)), (8, 5000)),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", nargs="?", default="core", choices=SETS)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--precisions", nargs="+", default=["float32", "int16"])
    options = parser.parse_args()
    ours = [column for precision in options.precisions for column in (f"sentei {precision}", "ratio", "error")]
    print_header(["case", *NAMES, *ours, "float32 share of limit"])
    ratios = {precision: [] for precision in options.precisions}
    for name, build, given in SETS[options.set]:
        if options.only not in name:
            continue
        torch.manual_seed(0)
        model, inputs = build().eval(), (given if torch.is_tensor(given) else torch.randn(given),)
        nets = {precision: sentei.compile(model, inputs, precision=precision) for precision in options.precisions}
        times, errors = compare(model, inputs, nets)
        best = min(times[peer] for peer in NAMES if peer in times)
        cells = [name, *(micros(times[peer]) if peer in times else "fails" for peer in NAMES)]
        for precision in nets:
            ratios[precision].append(best / times[precision])
            cells += [micros(times[precision]), f"{ratios[precision][-1]:.2f}", f"{errors[precision]:.0e}"]
        graph = nets["float32"].graph
        print_row([*cells, f"{least_time(rewrite(graph, sizes=graph.example)) / times['float32']:.0%}"])
    means = ", ".join(f"{precision} {statistics.geometric_mean(each):.2f}" for precision, each in ratios.items())
    print(f"\nGeometric mean of the ratios to the best peer: {means}. Peak: {2 * peak_macs() / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
