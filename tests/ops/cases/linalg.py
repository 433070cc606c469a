"""Diagonals, decompositions, solvers and Fourier transforms."""

import numpy as np
import scipy.linalg

from tests.ops.harness import array, bools, case, floats, ints

X = floats(2, 3, 4)
SQUARE = floats(2, 4, 4, low=-1, high=1) + 3 * np.eye(4, dtype=np.float32)
PIVOTED = SQUARE[0][[2, 0, 3, 1]]  # its determinant is negative
TALL, WIDE = floats(5, 3), floats(2, 4)
COMPLEX = (floats(3, 4) + 1j * floats(3, 4, seed=1)).astype(np.complex64)


def diag(x):
    result = np.zeros(x.shape * 2, x.dtype)
    for index in np.ndindex(x.shape):
        result[index * 2] = x[index]
    return result


def set_diag(x, diagonal):
    result, steps = x.copy(), np.arange(diagonal.shape[-1])
    result[..., steps, steps] = diagonal
    return result


def lu(x, dtype=np.int32):
    rows, lower, upper = scipy.linalg.lu(x, p_indices=True)
    return np.tril(lower, -1) + upper, np.argsort(rows).astype(dtype)


def svd(x):
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    return s, u, vt.swapaxes(-1, -2)


def ridge(a, b):
    return np.linalg.solve(a.T @ a + 0.5 * np.eye(a.shape[1]), a.T @ b)


def least_squares(a, b):
    return np.linalg.lstsq(a, b, rcond=None)[0]


CASES = [
    case("diag", diag, floats(2, 3)),
    case("diag", np.diag, ints(3)),
    case("diag_part", lambda x: np.einsum("ijij->ij", x), floats(2, 3, 2, 3)),
    case("diag_part", np.diag, bools(3, 3)),
    case("matrix_diag", lambda x: np.stack([np.diag(row) for row in x]), array([[1, np.inf], [3, 4]])).but(
        gradient=False
    ),
    case("matrix_diag", np.diag, floats(3)),
    case("matrix_diag_part", lambda x: np.diagonal(x, 0, 1, 2), X),
    case("set_diag", set_diag, X, floats(2, 3)),
    case("set_diag", set_diag, ints(4, 2), ints(2)),
    case("trace", lambda x: np.trace(x, 0, 1, 2), X),
    case("trace", lambda x: np.trace(x, dtype=np.int32), ints(0, 0)),
    case("matrix_band_part", lambda x: np.triu(np.tril(x, 2), -1), SQUARE, 1, 2),
    case("matrix_band_part", np.tril, ints(3, 4), -1, 0),
    case("matrix_band_part", np.triu, ints(3, 4), 0, 2**40),
    case("triu", lambda x: np.triu(x, 1), X, 1),
    case("triu", lambda x: np.triu(x, -1), ints(3), -1),
    case("tri", lambda: np.tri(3, 4, -1, np.int32), "int32", 3, 4, -1),
    case("tri", lambda: np.tri(3, dtype=np.float32), rows=3),
    case("cholesky", np.linalg.cholesky, SQUARE),
    case("cholesky", np.linalg.cholesky, floats(0, 0)),
    case("lu", lu, PIVOTED),
    case("lu", lambda x: lu(x, np.int64), SQUARE, permutation_dtype="int64"),
    case("qr", lambda x: tuple(np.linalg.qr(x)), X),
    case("qr", lambda x: tuple(np.linalg.qr(x)), TALL),
    case("qr", lambda x: tuple(np.linalg.qr(x, "complete")), TALL, True).but(gradient=False),  # Q is not unique
    case("svd", svd, TALL),
    case("svd", svd, PIVOTED, True),
    case("svd", lambda x: np.linalg.svd(x, compute_uv=False), X, compute_uv=False),
    case("matrix_determinant", np.linalg.det, SQUARE),
    case("matrix_determinant", np.linalg.det, array([[1, 2], [2, 4]])),
    case("log_matrix_determinant", lambda x: np.log(-np.linalg.det(x)), PIVOTED),
    case("logdet", lambda x: np.log(np.linalg.det(x)), SQUARE),
    case("logdet", lambda x: np.log(np.linalg.det(x)), PIVOTED).but(gradient=False),
    case("matrix_inverse", np.linalg.inv, SQUARE),
    case("solve", np.linalg.solve, SQUARE, floats(4, 2)),
    case("solve", lambda a, b: np.linalg.inv(a).swapaxes(1, 2) @ b, SQUARE, floats(4), True),
    case("triangular_solve", lambda a, b: np.linalg.solve(np.tril(a), b), SQUARE, floats(2, 4, 3)),
    case("triangular_solve", lambda a, b: np.linalg.solve(np.triu(a).T, b), SQUARE[0], floats(2, 4, 1), False, True),
    case("lstsq", least_squares, TALL, floats(5, 2)),
    case("lstsq", ridge, WIDE, floats(2), 0.5),
    case("lstsq", least_squares, WIDE, floats(2, 3), fast=False),
    case("lstsq", ridge, TALL, floats(5, 2), 0.5, False),
    case("lstsq", least_squares, TALL[:, [0, 1, 0]], floats(5), fast=False).but(gradient=(1,)),  # of rank 2
    case("fft", np.fft.fft, COMPLEX),
    case("fft", lambda x: np.fft.fft(x, 5, 0, "ortho"), ints(3, 2), 5, 0, norm="ortho").but(tolerance=5),
    case("ifft", lambda x: np.fft.ifft(x, 2, 0), COMPLEX, 2, -2),
    case("rfft", lambda x: np.fft.rfft(x, norm="forward"), ints(2, 5), norm="forward"),
    case("irfft", np.fft.irfft, COMPLEX),
    case("irfft", lambda x: np.fft.irfft(x, 5, 0), floats(3, 2), 5, 0).but(half=False),  # it gives float32
    case("real", np.real, COMPLEX),
    case("real", np.real, floats(2)),
    case("imag", np.imag, COMPLEX),
    case("imag", np.imag, floats(2)),
]
