"""Each example runs, in its quick mode, and its own comparison comes out right."""

import runpy
import subprocess
import sys
import wave
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import sentei

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Runs a script in this process, and returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def test_the_lstm_runs_on_the_core_as_on_the_host(example, capsys):
    found = example("lstm_to_cortex_m4.py", "--quick")
    assert "same bits as this computer: True" in capsys.readouterr().out
    assert found["after"].cycles < found["before"].cycles / 2 and Path("lstm-out/firmware/src/digits.c").exists()


def test_the_cnn_loads_back_smaller(example):
    fresh = example("cnn.py", "--quick")["ResidualCNN"]()
    assert sentei.load("cnn-out/model.sentei", fresh).head.in_features < 48


def test_the_forecaster_streams_what_it_computes_whole(example):
    found = example("forecaster.py", "--quick")
    assert found["result"].run.metric == "relative_error"
    np.testing.assert_allclose(found["forecast"], found["result"].model(found["window"]).detach(), atol=1e-5)


def test_two_processes_agree(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", EXAMPLES / "two_processes.py", "--quick"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert "All 2 processes hold the same weights: True" in done.stdout, done.stderr


@pytest.mark.skipif(find_spec("silero_vad") is None, reason="needs the silero-vad package")
def test_the_detector_agrees_with_onnx_runtime(example):
    sound = (3000 * np.random.default_rng(0).standard_normal(512 * 8)).astype("<i2")
    with wave.open("noise.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(sound.tobytes())
    found = example("voice_activity.py", "noise.wav")
    assert list(found["spans"]([0.1, 0.9, 0.4, 0.2, 0.4])) == [pytest.approx((0.032, 0.096))]

    path = Path(find_spec("silero_vad").origin).parent / "data/silero_vad.onnx"
    detector, session = found["Detector"](path), onnxruntime.InferenceSession(path)
    padded, state = np.pad(sound / np.float32(32768), (64, 0))[None], np.zeros((2, 1, 128), np.float32)
    for i, chunk in enumerate(found["chunks"]("noise.wav")):
        feed = {"input": padded[:, 512 * i : 512 * i + 576], "state": state, "sr": np.array(16000)}
        wanted, state = session.run(None, feed)
        assert detector.hear(chunk) == pytest.approx(wanted.item(), abs=1e-4)
    assert i == 7
