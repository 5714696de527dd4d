"""Fourier transforms of real signals, as products with their basis, and the ways back from complex to real."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.operators import FLOAT
from sentei.interchange.torch_in.operators.call import Table, plain, weights
from sentei.interchange.torch_in.sizes import fixed

_LONGEST = 4096  # the basis grows with the square of the size: here it is 67 MB


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value


def _basis(size: Any, bins: int | None = None) -> np.ndarray:
    """[2 bins, size]: the rows that give the real parts, then the imaginary ones."""
    if fixed(size, "the model takes a Fourier transform along it") > _LONGEST:
        raise UnsupportedError(f"a Fourier transform of more than {_LONGEST} points")
    angles = np.outer(np.arange(bins or size // 2 + 1), np.arange(size)) % size * (-2 * np.pi / size)
    return np.concatenate([np.cos(angles), np.sin(angles)])


def _halves(y: Value, axis: int) -> Complex:
    return Complex(*composite.split(y, axis, [y.shape[axis] // 2] * 2))


def _stft(x: Value, size: int, hop: Any, width: Any, window: Any, normalised: bool, onesided: Any, *rest: Any) -> Any:
    """`torch.stft` has padded the signal already."""
    as_complex, align_to_window = rest
    if align_to_window:
        raise UnsupportedError("stft with align_to_window")
    window = np.ones(width or size) if window is None else weights(window, "stft")
    window = np.pad(window, ((size - len(window)) // 2, (size - len(window) + 1) // 2))
    basis = _basis(size, size if onesided is False else None) * window / (size**0.5 if normalised else 1)
    y = ops.conv(ops.with_rank(ops.unsqueeze(x, -2), 3), basis[:, None].astype(FLOAT), stride=[hop or size // 4])
    spectrum = _halves(y if x.rank == 2 else ops.squeeze(y, [0]), -2)
    return spectrum if as_complex else _as_real(spectrum)


def _rfft(x: Value, size: Any, axis: int, norm: str | None) -> Complex:
    size = x.shape[axis] if size is None else size
    x = composite.pad(ops.move_axis(ops.cast(x, FLOAT), axis, -1), [(0, size - x.shape[axis])])
    basis = _basis(size) / size ** {"forward": 1, "ortho": 0.5}.get(norm or "", 0)
    return _halves(ops.move_axis(ops.linear(x, basis.astype(FLOAT)), -1, axis), axis)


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
