"""Formulas for normalizations, attention, losses and recurrent layers, each in a stable form."""

import numpy as np

from tests.support.oracle.elementwise import sigmoid, tanh
from tests.support.oracle.reductions import exponentials, largest, matmul, mean, norm, total
from tests.support.oracle.roughening import FUNCTION
from tests.support.oracle.windows import per_channel


def _softmax(r, x, axis=-1):
    weights = exponentials(r, r(x - largest(r, x, (axis,)), 2))
    return r(weights / total(r, weights, (axis,)), 2)


def _log_softmax(r, x, axis):
    shifted = r(x - largest(r, x, (axis,)))
    return r(shifted - r(np.log(total(r, exponentials(r, shifted), (axis,))), FUNCTION))


def _over_rms(r, x, axes, epsilon):
    return r(x / np.sqrt(mean(r, r(x * x), axes) + epsilon), 4)


def _standardized(r, x, axes, epsilon):
    return _over_rms(r, r(x - mean(r, x, axes)), axes, epsilon)


def _axes_from(x, axis):
    return tuple(range(axis % x.ndim, x.ndim))


def _layer_normalization(r, x, scale, axis, epsilon):
    return r(_standardized(r, x, _axes_from(x, axis), epsilon) * scale, 2)


def _rms_normalization(r, x, scale, axis, epsilon):
    return r(_over_rms(r, x, _axes_from(x, axis), epsilon) * scale, 2)


def _group_normalization(r, x, scale, bias, epsilon, num_groups=None):
    groups = num_groups or x.shape[1]
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    normalized = _standardized(r, grouped, _axes_from(grouped, 2), epsilon).reshape(x.shape)
    return r(r(normalized * per_channel(scale, x), 2) + per_channel(bias, x), 1)


def _batch_normalization(r, x, *parameters):
    """Its parameters may be folded into one scale and one shift."""
    scale, bias, centre, variance = (per_channel(one, x) for one in parameters)
    scale = r(scale / np.sqrt(variance + 1e-5), 4)
    return r(r(x * scale, 2) + r(bias - r(centre * scale, 2), 1), 1)


def _mean_variance_normalization(r, x, axes):
    centred = r(x - mean(r, x, tuple(axes)))
    return r(centred / (np.sqrt(mean(r, r(centred**2), tuple(axes))) + 1e-9), 4)


def _lp_normalization(r, x, axis, p):
    length = norm(r, x, (axis,), p)
    return np.where(length == 0, 0, r(x / length, 2))


def _attention(r, query, key, value, is_causal):
    if is_causal and not all(np.isfinite(one).all() for one in (query, key, value)):
        raise ValueError("what is masked may be skipped, or multiplied by 0")
    key, value = (np.repeat(one, query.shape[1] // one.shape[1], 1) for one in (key, value))
    scores = r(matmul(r, query, key.swapaxes(2, 3)) / np.sqrt(query.shape[3]), 4)
    if is_causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    return matmul(r, _softmax(r, scores), value)


def _rotary_embedding(r, x, cosines, sines, interleaved):
    half, result = x.shape[-1] // 2, np.empty_like(x)
    first, second = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:half], np.s_[half:])
    real, imaginary, cosines, sines = (
        x[..., first],
        x[..., second],
        cosines[:, None],
        sines[:, None],
    )
    result[..., first] = r(real * cosines, 1) - r(imaginary * sines, 1)
    result[..., second] = r(real * sines, 1) + r(imaginary * cosines, 1)
    return r(result, 1)


def _affine_grid(r, theta, size, align_corners):
    def coordinates(count):
        if align_corners and count == 1:
            raise ValueError("one point cannot lie in both corners")
        end = 1 if align_corners else 1 - 1 / count
        return r(np.linspace(-end, end, count), 2 * count, 1)

    grids = np.meshgrid(*map(coordinates, size[2:]), indexing="ij")
    points = np.stack([*grids[::-1], np.ones(size[2:])], -1)
    result = matmul(r, points.reshape(-1, len(grids) + 1), theta.swapaxes(1, 2))
    result = r.unspecified(result, np.isinf(theta).any(2)[:, None])  # A coordinate may be 0.
    return result.reshape(len(theta), *size[2:], len(grids))


def _likelihood_loss(r, x, labels, reduction):
    losses = -np.take_along_axis(x, labels[:, None], 1)[:, 0]
    if reduction == "none":
        return losses
    return {"sum": total, "mean": mean}[reduction](r, losses, _axes_from(losses, 0)).reshape(())


def _cross_entropy_loss(r, x, labels, reduction):
    return _likelihood_loss(r, _log_softmax(r, x, 1), labels, reduction)


def _rnn_step(r, gate, hidden, cell):
    return tanh(r, gate(0, hidden)), cell


def _gru_step(r, gate, hidden, cell):
    update, reset = sigmoid(r, gate(0, hidden)), sigmoid(r, gate(1, hidden))
    new = tanh(r, gate(2, r(reset * hidden)))
    return r((1 - update) * new + update * hidden, 4, np.abs(new) + np.abs(hidden)), cell


def _lstm_step(r, gate, hidden, cell):
    entering, leaving, kept = (sigmoid(r, gate(number, hidden)) for number in range(3))
    cell = r(r(kept * cell, 1) + r(entering * tanh(r, gate(3, hidden)), 1), 1)
    return r(leaving * tanh(r, cell)), cell


def _recurrent(step):
    def evaluate(r, x, weights, recurrence, hidden_size, direction):
        matrices = np.concatenate([weights[0], recurrence[0]], 1)
        matrices = matrices.reshape(-1, hidden_size, matrices.shape[1])
        hidden = cell = np.zeros((x.shape[1], hidden_size))
        states, way = [], -1 if direction == "reverse" else 1
        for item in x[::way]:

            def gate(number, state, item=item):
                return matmul(r, np.concatenate([item, state], 1), matrices[number].T)

            hidden, cell = step(r, gate, hidden, cell)
            states.append(hidden)
        return [np.stack(states[::way])[:, None], hidden[None]]

    return evaluate


FORMULAS = {
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "LayerNormalization": _layer_normalization,
    "RMSNormalization": _rms_normalization,
    "GroupNormalization": _group_normalization,
    "InstanceNormalization": _group_normalization,
    "BatchNormalization": _batch_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "LpNormalization": _lp_normalization,
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
    "AffineGrid": _affine_grid,
    "NegativeLogLikelihoodLoss": _likelihood_loss,
    "SoftmaxCrossEntropyLoss": _cross_entropy_loss,
    "RNN": _recurrent(_rnn_step),
    "GRU": _recurrent(_gru_step),
    "LSTM": _recurrent(_lstm_step),
}
