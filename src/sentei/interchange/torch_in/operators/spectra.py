"""Fourier transforms of real signals, as one or two matrix products, and the ways back from complex to real."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sentei.codegen.index import product, static
from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.operators import FLOAT
from sentei.interchange.torch_in.operators.call import Table, plain
from sentei.interchange.torch_in.sizes import fixed

_LONGEST_FACTOR = 1024  # a factor's matrix grows with its square


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value


def _turns(frequencies: np.ndarray, times: np.ndarray, size: int) -> np.ndarray:
    return np.exp(np.multiply.outer(frequencies, times) % size * (-2j * np.pi / size))


def _transform(x: Value, bins: int, scale: float) -> Complex:
    """The first `bins` frequencies along the last axis.

    One step of Cooley and Tukey's method: with time as n = short i + j and frequency as k = p + long q, a transform
    over i gives every p, and then for each p a sum over j gives every q.
    """
    outer, size = x.shape[:-1], static(x.shape[-1])
    short = 1 if size < 64 else max(d for d in range(1, math.isqrt(size) + 1) if size % d == 0)
    long, rows = size // short, product(outer)
    if long > _LONGEST_FACTOR:
        raise UnsupportedError(
            f"a Fourier transform of {size} points, which has no two factors up to {_LONGEST_FACTOR}"
        )
    first = _turns(np.arange(min(long, bins)), np.arange(long), long) * scale
    first = np.stack([first.real, first.imag], 1).reshape(-1, long).astype(FLOAT)
    y = ops.linear(ops.move_axis(ops.reshape(x, (rows, long, short)), 1, 2), first)  # [rows, j, p and part]
    if short == 1:
        y = ops.reshape(y, (*outer, bins, 2))
        return Complex(ops.select(y, -1, 0), ops.select(y, -1, 1))
    count = -(-bins // long)
    turns = _turns(np.arange(long)[:, None] + long * np.arange(count), np.arange(short), size).mT  # [p, j, q]
    second = np.block([[turns.real, turns.imag], [-turns.imag, turns.real]])
    y = ops.reshape(ops.transpose(ops.reshape(y, (rows, short, long, 2)), (2, 0, 3, 1)), (long, rows, 2 * short))
    y = ops.reshape(ops.matmul(y, x.graph.constant(second)), (long, rows, 2, count))
    y = ops.narrow(ops.reshape(ops.transpose(y, (2, 1, 3, 0)), (2, *outer, count * long)), -1, 0, bins)
    return Complex(ops.select(y, 0, 0), ops.select(y, 0, 1))


def _moved(z: Complex, axis: int) -> Complex:
    return Complex(ops.move_axis(z.real, -1, axis), ops.move_axis(z.imag, -1, axis))


def _stft(x: Value, size: int, hop: Any, width: Any, window: Any, normalised: bool, onesided: Any, *rest: Any) -> Any:
    """`torch.stft` has padded the signal already."""
    as_complex, align_to_window = rest
    if align_to_window:
        raise UnsupportedError("stft with align_to_window")
    window = x.graph.constant(np.ones(width or size)) if window is None else window
    spare = size - window.shape[0]
    frames = composite.frames(x, -1, size, hop or size // 4) * ops.pad(window, [(spare // 2, spare - spare // 2)])
    spectrum = _moved(
        _transform(frames, size if onesided is False else size // 2 + 1, size**-0.5 if normalised else 1), -2
    )
    return spectrum if as_complex else _as_real(spectrum)


def _rfft(x: Value, size: Any, axis: int, norm: str | None) -> Complex:
    size = fixed(x.shape[axis] if size is None else size, "the model takes a Fourier transform along it")
    x = composite.pad(ops.move_axis(ops.cast(x, FLOAT), axis, -1), [(0, size - x.shape[axis])])
    return _moved(_transform(x, size // 2 + 1, size ** -{"forward": 1, "ortho": 0.5}.get(norm or "", 0)), axis)


def _as_real(z: Complex) -> Value:
    return composite.stack([z.real, z.imag], -1)


TRANSFORMS: Table = {"stft": plain(_stft), "fft_rfft": plain(_rfft)}
ON_COMPLEX: Table = {
    "abs": plain(lambda z: ops.apply("sqrt", z.real * z.real + z.imag * z.imag)),
    "angle": plain(lambda z: composite.atan2(z.imag, z.real)),
    "real": plain(lambda z: z.real),
    "imag": plain(lambda z: z.imag),
    "view_as_real": plain(_as_real),
}
