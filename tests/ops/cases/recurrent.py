"""Recurrent layers, against loops over single examples."""

import numpy as np
from scipy.special import expit

from tests.ops.harness import array, case, floats

TIME, BATCH, IN, N = 4, 3, 5, 2
X = floats(TIME, BATCH, IN)
H, C = floats(BATCH, N, seed=1), floats(BATCH, N, seed=2)
LENGTHS = array([4, 0, 2], np.int32)


def small(*shape, seed=0):
    return floats(*shape, low=-0.8, high=0.8, seed=seed)


def named(op, reference, **arguments):
    """A case whose reference takes the op's own arguments, all by name."""
    names = [name for name, value in arguments.items() if isinstance(value, np.ndarray)]
    return case(op, lambda *arrays: reference(**arguments | dict(zip(names, arrays, strict=True))), **arguments)


def gru(x, h, wx, wh, b=0.0):
    sequence = []
    for now in x:
        given, held = now @ wx + b, (h + np.zeros((BATCH, N))) @ wh
        r, u = expit(given[:, :N] + held[:, :N]), expit(given[:, N : 2 * N] + held[:, N : 2 * N])
        sequence.append(h := u * h + (1 - u) * np.tanh(given[:, 2 * N :] + r * held[:, 2 * N :]))
    return np.reshape(sequence, (len(x), BATCH, N))


def gru_cell(x, h, wru, wc, bru=0.0, bc=0.0):
    r, u = np.hsplit(expit(np.hstack([x, h]) @ wru + bru), 2)
    c = np.tanh(np.hstack([x, r * h]) @ wc + bc)
    return r, u, c, u * h + (1 - u) * c


def sru_cell(x, c, w, b):
    (candidate, f, r), (bf, br) = np.hsplit(x @ w, 3), np.split(b, 2)
    f, r = expit(f + bf), expit(r + br)
    c = f * c + (1 - f) * candidate
    return r * np.tanh(c) + (1 - r) * x, c


def sru(x, weights, initial_c=0.0, mask=1.0, bias=None):
    h, c = np.zeros_like(x), np.zeros_like(x)
    for t in range(x.shape[2]):
        last = c[..., t - 1] if t else initial_c
        h[..., t], c[..., t] = sru_cell(x[..., t] * mask, last, weights.T, np.zeros(2 * N) if bias is None else bias)
    return h, c


def activation(name, alpha=None, beta=None):
    return {
        "tanh": np.tanh,
        "sigmoid": expit,
        "relu": lambda x: np.maximum(x, 0),
        "affine": lambda x: alpha * x + beta,
        "leaky_relu": lambda x: np.where(x < 0, (alpha or 0.01) * x, x),
        "threshhold_relu": lambda x: x * (x > alpha),
        "scaled_tanh": lambda x: alpha * np.tanh(beta * x),
        "hard_sigmoid": lambda x: np.clip(x / 5 + 0.5, 0, 1),
        "elu": lambda x: np.where(x < 0, np.expm1(x), x),
        "softsign": lambda x: x / (1 + abs(x)),
        "softplus": lambda x: np.log1p(np.exp(x)),
    }[name]


def lstm_step(i, f, g, o, c, peepholes, clip, gate=expit, cell=np.tanh, out=np.tanh):
    i, f, g = gate(i + peepholes[0] * c), gate(f + peepholes[1] * c), cell(g)
    c = np.clip(f * c + i * g, -(clip or np.inf), clip or np.inf)
    o = gate(o + peepholes[2] * c)
    return i, c, f, o, g, out(c), o * out(c)


def lstm_layer(x, data_format="tns", direction_mode="fwd", **given):
    x = np.einsum(f"{data_format.replace('2', '')}->tns", x)
    backward = {"fwd": [False], "bwd": [True]}.get(direction_mode, [False, True])
    roles = {"gate": "sigmoid", "cell": "tanh", "out": "tanh"}.items()
    acts = [activation(given.get(f"{r}_act", d), given.get(f"{r}_alpha"), given.get(f"{r}_beta")) for r, d in roles]

    def part(name, side, *shape):
        return np.zeros(shape) if name not in given else given[name][side] if len(backward) == 2 else given[name]

    sequence = np.zeros((len(backward), TIME, BATCH, N))
    last_h, last_c = np.zeros((2, len(backward), BATCH, N))
    for side, example in np.ndindex(len(backward), BATCH):
        length = given.get("max_ts_length", [TIME] * BATCH)[example]
        steps = range(TIME - length, TIME) if given.get("padding") == "start" else range(length)
        h, c = part("y_last", side, BATCH, N)[example], part("c_last", side, BATCH, N)[example]
        peepholes = np.split(part("peephole_weights", side, 3 * N), 3)
        for t in reversed(steps) if backward[side] else steps:
            z = x[t, example] @ part("weights", side) + h @ part("r_weights", side) + part("bias", side, 4 * N)
            _, c, *_, h = lstm_step(*np.split(z, 4), c, peepholes, given.get("cell_clip"), *acts)
            sequence[side, t, example], last_h[side, example], last_c[side, example] = h, h, c
    if direction_mode == "bidir_extra_dim":
        sequence = np.einsum("dtns->" + {"nts": "ntds", "nst": "ndst"}.get(data_format, "tdns"), sequence)
    else:
        joined = np.concatenate(sequence, -1) if direction_mode == "bidir_concat" else sequence.sum(0)
        sequence = np.einsum(f"tns->{data_format}", joined)
    results = [sequence, *(last if len(backward) == 2 else last[0] for last in (last_h, last_c))]
    asked = given.get("ret_full_sequence", True), given.get("ret_last_h"), given.get("ret_last_c")
    return [result for result, wanted in zip(results, asked, strict=True) if wanted]


def layer(data_format="tns", direction_mode="fwd", complete=False, **options):
    lead = (2,) if direction_mode.startswith("bidir") else ()
    if complete:
        options |= {"c_last": small(*lead, BATCH, N), "y_last": small(*lead, BATCH, N, seed=1)}
        options |= {"bias": small(*lead, 4 * N), "peephole_weights": small(*lead, 3 * N)}
        options |= {"ret_last_h": True, "ret_last_c": True}
    return named(
        "lstm_layer",
        lstm_layer,
        x=np.einsum(f"tns->{data_format.replace('2', '')}", X),
        weights=small(*lead, IN, 4 * N),
        r_weights=small(*lead, N, 4 * N),
        data_format=data_format,
        direction_mode=direction_mode,
        **options,
    )


def lstm_cell(x, c_last, y_last, weights, bias=0.0, forget_bias=0.0, cell_clip=0.0, **peepholes):
    i, g, f, o = np.hsplit(np.hstack([x, y_last]) @ weights + bias, 4)
    peepholes = [peepholes.get(f"{gate}_peephole_weights", 0) for gate in ("input", "forget", "output")]
    return lstm_step(i, f + forget_bias, g, o, c_last, peepholes, cell_clip)


def lstm_block(x, c_last=0 * C, y_last=0 * H, max_ts_length=TIME, data_format="tns", **rest):
    steps = []
    for t, now in enumerate(np.einsum(f"{data_format}->tns", x)):
        results = _, c_last, *_, y_last = lstm_cell(now, c_last, y_last, **rest)
        steps.append(np.array(results) * np.reshape(t < max_ts_length, (-1, 1)))
    return list(np.einsum(f"trns->r{data_format}", steps))


def projected(x, h, c, wx, wh, peepholes, projection, bias):
    i, f, g, o = np.hsplit(x @ wx + h @ wh + bias, 4)
    _, c, *_, h = lstm_step(i, f + 1, g, o, c, np.split(peepholes, 3), 0.9)
    return np.clip(h @ projection, -0.2, 0.2), c


def unprojected(x, h, c, wx, wh):
    _, c, *_, h = lstm_step(*np.hsplit(x @ wx + h @ wh, 4), c, (0, 0, 0), 0)
    return h, c


PACKED = {"weights": small(IN + N, 4 * N)}
BLOCK = PACKED | {"c_last": C, "y_last": H, "bias": small(4 * N), "forget_bias": 1.0, "cell_clip": 0.9}
BLOCK |= {f"{gate}_peephole_weights": small(N, seed=gate) for gate in ("input", "forget", "output")}
UNITS = floats(BATCH, N, TIME)

CASES = [
    case("gru", gru, X, H, small(IN, 3 * N), small(N, 3 * N), small(3 * N)),
    case("gru", lambda x, wx, wh: gru(x, 0, wx, wh), X, 0, small(IN, 3 * N), small(N, 3 * N)),
    case("gru", gru, X[:0], H, small(IN, 3 * N), small(N, 3 * N)),
    case("gru_cell", gru_cell, X[0], H, small(IN + N, 2 * N), small(IN + N, N), small(2 * N), small(N)),
    named("sru", sru, x=UNITS, initial_c=C, mask=small(BATCH, N), weights=small(3 * N, N), bias=small(2 * N)),
    named("sru", sru, x=UNITS, weights=small(3 * N, N)),
    case("sru_cell", sru_cell, H, C, small(N, 3 * N), small(2 * N)),
    layer("nts", "bidir_concat", True, max_ts_length=LENGTHS, cell_clip=0.6, cell_act="softsign"),
    layer(),
    layer("nst", "bwd", True, max_ts_length=LENGTHS, padding="start", gate_act="hard_sigmoid", out_act="elu"),
    layer("t2ns", "bidir_extra_dim", cell_act="relu", out_act="scaled_tanh", out_alpha=1.5, out_beta=0.5),
    layer("nst", "bidir_sum", gate_act="affine", gate_alpha=0.1, gate_beta=0.5, out_act="leaky_relu"),
    layer(cell_act="softplus", out_act="threshhold_relu", out_alpha=0.1, ret_full_sequence=False, ret_last_c=True),
    named("lstm_cell", lstm_cell, x=X[0], **BLOCK),
    named("lstm_block", lstm_block, x=X.transpose(1, 2, 0), data_format="nst", max_ts_length=array(3, int), **BLOCK),
    named("lstm_block", lstm_block, x=X, **PACKED),
    case(
        "projected_lstm_cell",
        projected,
        *(X[0], floats(BATCH, 3), C, small(IN, 4 * N), small(3, 4 * N), small(3 * N), small(N, 3), small(4 * N)),
        cell_clip=0.9,
        projection_clip=0.2,
        forget_bias=1,
    ),
    case("projected_lstm_cell", unprojected, X[0], H, C, small(IN, 4 * N), small(N, 4 * N)),
]
