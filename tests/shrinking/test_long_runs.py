import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toy_tasks import accuracy, classifier, mlp, parameters, same_weights

import sentei
from sentei.shrinking.timing import PRICES, price_key

SEARCH = {"max_drop": 0.05, "steps": 90}


class Killed(BaseException):
    pass


def loss_that_raises(error, after):
    """Cross-entropy, until `after` training steps have been taken."""
    steps = []

    def loss(outputs, targets):
        if "Addmm" in type(outputs.grad_fn).__name__:  # straight from a model in training
            steps.append(1)
            if len(steps) == after:
                raise error
        return F.cross_entropy(outputs, targets)

    loss.steps = steps
    return loss


def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    model, train, val = classifier()
    whole = sentei.shrink(model, train, val, **SEARCH, loss=F.cross_entropy)
    with pytest.raises(Killed):
        sentei.shrink(model, train, val, **SEARCH, loss=loss_that_raises(Killed, 70), checkpoint=tmp_path)
    counting = loss_that_raises(Killed, None)
    resumed = sentei.shrink(model, train, val, **SEARCH, loss=counting, checkpoint=tmp_path)
    assert len(counting.steps) < 45 and same_weights(resumed.model, whole.model)
    assert [replace(r, seconds=0) for r in resumed.history] == [replace(r, seconds=0) for r in whole.history]
    with pytest.raises(sentei.SenteiError, match="another model, data or settings"):
        sentei.shrink(model, train, val, **SEARCH, seed=1, checkpoint=tmp_path)


def test_resumed_rounds_are_priced_for_this_machine(tmp_path, monkeypatch):
    model, train, val = classifier()
    options = {"max_drop": 0.1, "steps": 0, "cost": "host", "checkpoint": tmp_path}
    first = sentei.shrink(model, train, val, **options)
    key = price_key("host", "float32")
    monkeypatch.setitem(PRICES, key, [2 * price for price in PRICES[key]])
    again = sentei.shrink(model, train, val, **options)
    assert [r.size.cost for r in again.history] == pytest.approx([2 * r.size.cost for r in first.history], rel=1e-3)


def test_ctrl_c_keeps_the_best_model_so_far():
    model, train, val = classifier()
    result = sentei.shrink(model, train, val, **SEARCH, loss=loss_that_raises(KeyboardInterrupt, 45))
    assert "Interrupted" in result.reason and result.run.steps < 50
    assert parameters(result.model) < parameters(model) and accuracy(result.model, val) >= result.baseline - 0.05


def test_progress_counts_the_steps_down_to_no_time_left():
    model, train, val = classifier()
    seen = []
    result = sentei.shrink(model, train, val, **SEARCH, progress=seen.append)
    assert [p.steps for p in seen] == sorted(p.steps for p in seen) and seen[0].seconds_left is None
    assert any(p.seconds_left for p in seen) and (seen[-1].seconds_left, seen[-1].rounds) == (0, result.history)


SCRIPT = """
import os, sys, torch, sentei, toy_tasks
model, train, val = toy_tasks.classifier()
model.insert(1, torch.nn.BatchNorm1d(32).eval())
seen = []
def loss(outputs, targets):
    if outputs.grad_fn is not None:
        seen.append(targets.tolist())
    return torch.nn.functional.cross_entropy(outputs, targets)
result = sentei.shrink(model, train, val, max_drop=0.1, steps=60, loss=loss, checkpoint=sys.argv[1] + "/rounds")
sentei.save(result.model, f"{sys.argv[1]}/{os.environ['RANK']}.sentei")
torch.save(seen[-1], f"{sys.argv[1]}/{os.environ['RANK']}.batch")
"""


def test_two_processes_under_torchrun_end_with_the_same_model(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, tmp_path / "script.py", tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=300)
    first, second = (sentei.load(tmp_path / f"{r}.sentei", mlp().insert(1, nn.BatchNorm1d(32))) for r in (0, 1))
    assert same_weights(first, second) and parameters(first) < parameters(mlp()) / 2
    assert torch.load(tmp_path / "0.batch") != torch.load(tmp_path / "1.batch")
