"""Find speech in a recording as it arrives, with Silero VAD (Silero Team, MIT) compiled from its ONNX file.

Needs `pip install --no-deps silero-vad` for the model, and a mono 16-bit WAV file at 16 kHz. Debian's
`pocketsphinx-testdata` has some, under /usr/share/pocketsphinx/test/data/librivox. PyTorch is never loaded.
"""

import argparse
import time
import wave
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import sentei

RATE, CHUNK, CONTEXT = 16_000, 512, 64  # the model reads 32 ms at a time, after the 4 ms before them
ON, OFF = 0.5, 0.35  # speech starts above one probability, and ends below the other


class Detector:
    """The file takes its LSTM's state as an input and returns the next one, so the caller carries it along."""

    def __init__(self, path):
        self.window = np.zeros((1, CONTEXT + CHUNK), np.float32)
        self.state = np.zeros((2, 1, 128), np.float32)
        self.net = sentei.compile(path, (self.window, self.state), constants={"sr": RATE})

    def hear(self, chunk):
        """The probability that these 512 samples are speech."""
        self.window[0, :CONTEXT] = self.window[0, -CONTEXT:]
        self.window[0, CONTEXT:] = chunk
        probability, self.state = self.net(self.window, self.state)
        return probability.item()


def chunks(path):
    """As a microphone would deliver them."""
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise SystemExit(f"{path} must be mono, 16-bit and {RATE} Hz.")
        while len(data := file.readframes(CHUNK)) == 2 * CHUNK:
            yield np.frombuffer(data, "<i2") / np.float32(32768)


def spans(probabilities):
    """Yields the start and end of each stretch of speech, in seconds, as soon as it has ended."""
    start, now = None, 0.0
    for probability in probabilities:
        if start is None and probability > ON:
            start = now
        elif start is not None and probability < OFF:
            yield start, now
            start = None
        now += CHUNK / RATE
    if start is not None:
        yield start, now


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", type=Path)
    parser.add_argument("--model", type=Path, help="silero_vad.onnx; by default, the installed package's")
    options = parser.parse_args()
    package = find_spec("silero_vad")
    if options.model is None and package is None:
        raise SystemExit("Install silero-vad, or give --model.")
    detector = Detector(options.model or Path(package.origin).parent / "data" / "silero_vad.onnx")

    started = time.process_time()
    for start, end in spans(map(detector.hear, chunks(options.wav))):
        print(f"speech from {start:6.2f} s to {end:6.2f} s")
    print(f"That took {(time.process_time() - started) * 1e3:.1f} ms of CPU.")


if __name__ == "__main__":
    main()
