import numpy as np
import scipy.signal

from tests.ops.harness import case, floats


def parts(z):
    return np.stack([z.real, z.imag], -1)


def frames(x, window):
    return parts(np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x[..., 0], 4, 1)[:, ::3] * window))


def triangles():
    """At 2 Hz a bin, the corners 0, 27.2, 55.4 and 84.7 Hz fall in these bins."""
    return np.stack([np.interp(np.arange(100), corners, [0, 1, 0]) for corners in ([0, 13, 27], [13, 27, 42])], 1)


CASES = [
    case("dft_of_parts", lambda x: parts(np.fft.fft(x[..., 0], 7, 1)), floats(2, 5, 1), 7),
    case("dft_of_parts", lambda x: parts(np.fft.ifft(x @ [1, 1j], axis=0)), floats(4, 3, 2), axis=0, inverse=True),
    case("dft_of_parts", lambda x: np.fft.irfft(x @ [1, 1j])[..., None], floats(2, 4, 2), inverse=True, onesided=True),
    case("stft_of_parts", frames, floats(2, 11, 1), 3, floats(4)),
    case("cosine_window", lambda: scipy.signal.get_window("blackman", 6), 6, (0.42, 0.5, 0.08)).but(result_dtype="f4"),
    case("mel_weights", triangles, 2, 199, 400, 0.0, 115.0).but(result_dtype="f4"),
]
