"""Silero VAD (MIT, from the silero-vad package): one chunk against the peers, agreement over a recording, and start-up.

    python benchmarks/silero.py [RECORDING.wav]

The recording is 16 kHz, 16-bit and mono. The default is a LibriVox reading from Debian's pocketsphinx-testdata.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import wave
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from timing import micros, print_header, print_row

import sentei
from sentei.timing import Entrant, enter_peers, race_entrants

DATA = Path(find_spec("silero_vad").origin).parent / "data"
MODEL = DATA / "silero_vad.onnx"
RECORDING = "/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0870.wav"
RATE, HOP, CONTEXT = 16000, 512, 64
STATE = np.zeros((2, 1, 128), np.float32)

START = "import numpy; x, state = numpy.zeros((1, 576), 'f'), numpy.zeros((2, 1, 128), 'f'); "
FIRST_ANSWERS = {
    "Python and NumPy alone": START,
    "sentei": START + f"import sentei; sentei.compile({str(MODEL)!r}, constants={{'sr': {RATE}}})(x, state)",
    "ONNX Runtime": START + f"import onnxruntime; onnxruntime.InferenceSession({str(MODEL)!r})"
    f".run(None, dict(input=x, state=state, sr=numpy.array({RATE})))",
}


def read_chunks(path):
    """[chunks, 1, 576]: each is 512 new samples after the last 64."""
    with wave.open(path) as file:
        if (file.getframerate(), file.getsampwidth(), file.getnchannels()) != (RATE, 2, 1):
            sys.exit(f"{path} is not 16 kHz, 16-bit and mono")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(samples, (CONTEXT, 0)), CONTEXT + HOP)
    return windows[::HOP, None].copy()


def listen(step, chunks):
    """The probability of speech in each chunk. Each runtime carries its own state, so errors can build up."""
    state, probabilities = STATE, []
    for chunk in chunks:
        probability, state = step(chunk, state)
        probabilities.append(probability.item())
    return np.array(probabilities)


def enter_all(nets, chunk, expected):
    """The peers get the shipped file, and also one with the rate and shapes fixed, which suits some of them better."""
    feed = {"input": chunk, "state": STATE}
    with tempfile.TemporaryDirectory() as folder:
        nets["sentei, fixed shapes"].export(fixed := Path(folder, "fixed.onnx"))
        files = {"": (MODEL, feed | {"sr": np.array(RATE)}), ", fixed shapes": (fixed, feed)}
        entrants = {}
        for suffix, (path, inputs) in files.items():
            present, absent = enter_peers(path, inputs)
            entrants |= {name + suffix: entrant for name, entrant in present.items()}
            for name, reason in absent.items():
                print(f"{name}{suffix}: {reason}\n")
    for name, entrant in list(entrants.items()):
        if not any(y.size == 1 and abs(y.item() - expected) < 1e-3 for y in entrant.outputs):
            print(f"{name} gives a wrong answer\n")
            del entrants[name]
    script = torch.jit.load(DATA / "silero_vad.jit").eval()
    entrants["PyTorch"] = Entrant([partial(script, torch.from_numpy(chunk[:, CONTEXT:]), RATE)], [])
    return entrants | {name: Entrant([partial(net, chunk, STATE)], []) for name, net in nets.items()}


def first_answer(program):
    """Seconds on the clock and of CPU: the medians of five fresh processes.

    One more runs first, and leaves the bytecode that installing a package would.
    """
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(6):
            start = os.times()
            subprocess.run([sys.executable, "-E", "-X", f"pycache_prefix={folder}", "-c", program], check=True)
            used = os.times_result(np.subtract(os.times(), start))
            times.append((used.elapsed, used.children_user + used.children_system))
    return np.median(times[1:], 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording", nargs="?", default=RECORDING)
    chunks = read_chunks(parser.parse_args().recording)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    load = partial(sentei.compile, MODEL, (chunks[0], STATE), constants={"sr": RATE})
    nets = {"sentei": load(), "sentei, fixed shapes": load(dynamic={"input": [], "state": []})}
    session = onnxruntime.InferenceSession(MODEL)

    def reference(chunk, state):
        return session.run(None, {"input": chunk, "state": state, "sr": np.array(RATE)})

    expected = listen(reference, chunks)
    errors = {name: np.abs(listen(net, chunks) - expected).max() for name, net in nets.items()}
    chunk = chunks[len(chunks) // 2]
    times = race_entrants(enter_all(nets, chunk, reference(chunk, STATE)[0].item()), rounds=100)
    best = min(seconds for name, seconds in times.items() if name not in nets)

    print(f"{len(chunks)} chunks, {np.mean(expected > 0.5):.0%} of them speech.\n")
    print_header(["runtime", "µs a chunk", "times the best peer", "largest difference from ONNX Runtime"])
    for name, seconds in times.items():
        print_row([name, micros(seconds), f"{best / seconds:.2f}", f"{errors[name]:.1e}" if name in errors else ""])
    print()
    print_header(["from starting Python to the first answer", "seconds", "seconds of CPU"])
    for name, program in FIRST_ANSWERS.items():
        print_row([name, *(f"{seconds:.2f}" for seconds in first_answer(program))])


if __name__ == "__main__":
    main()
