"""Shrink on several processes:  torchrun --standalone --nproc-per-node 2 examples/two_processes.py

Every process makes the same call. They share each step's gradients, and all get the same smaller model.
The data is scikit-learn's handwritten digits (Alpaydin and Kaynak).
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sentei

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("two-out"))
parser.add_argument("--quick", action="store_true", help="a few seconds, and a worse model")
options = parser.parse_args()

if "RANK" not in os.environ:
    raise SystemExit(__doc__.splitlines()[0])
dist.init_process_group("gloo")  # on GPUs: "nccl", with the model on this process's own device
rank = dist.get_rank()

torch.manual_seed(0)  # the same split everywhere
digits = load_digits()
images, labels = torch.tensor(digits.data / 8 - 0.6).float(), torch.tensor(digits.target)
test_rows, val_rows, train_rows = torch.randperm(len(images)).tensor_split([360, 720])
copies = train_rows.repeat(24)  # with noise, since so few digits are soon memorised
train = images[copies] + 0.35 * torch.randn(len(copies), 64), labels[copies]
val, test = (images[val_rows], labels[val_rows]), (images[test_rows], labels[test_rows])

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
shared = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(shared.parameters(), lr=2e-3)
torch.manual_seed(1 + rank)  # but batches of its own
for rows in torch.randint(len(copies), (50 if options.quick else 600, 64)):
    optimizer.zero_grad()
    F.cross_entropy(shared(train[0][rows]), train[1][rows], label_smoothing=0.1).backward()
    optimizer.step()

goal = {"keep": 0.25, "steps": 20} if options.quick else {"max_drop": 0.015}
result = sentei.shrink(model.eval(), train, val, test=test, **goal)

checksum = sum(parameter.double().abs().sum().item() for parameter in result.model.parameters())
checksums = [None] * dist.get_world_size()
dist.all_gather_object(checksums, checksum)
if rank == 0:
    print(result)
    print(f"All {len(checksums)} processes hold the same weights:", len(set(checksums)) == 1)
    options.out.mkdir(parents=True, exist_ok=True)
    sentei.save(result.model, options.out / "model.sentei")
dist.destroy_process_group()
