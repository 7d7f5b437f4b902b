"""The C form of Keras's own layers, and of those of the receivers for short blocks."""

import math

import numpy as np

from e2e_keras.backend import keras
from e2e_keras.export.c_program import (
    CArray,
    CProgram,
    Translator,
    build_unsupported_error,
    format_conjugate_product,
)
from e2e_keras.schemes.block.networks.detectors import (
    NOISE_ESTIMATE_PENALTY_NATS,
    NOISE_RATIO_RANGE,
    MixtureDetector,
    NoiseAdaptiveSubspace,
    Subspace,
)
from e2e_keras.schemes.block.reference.networks.layers import Equalise

ACTIVATIONS = {
    "relu": "{0} > 0 ? {0} : 0",
    "elu": "{0} > 0 ? {0} : expm1f({0})",
    "silu": "{0} / (1 + expf(-{0}))",
    "tanh": "tanhf({0})",
}


def _translate_activation(program: CProgram, layer: keras.Layer, shape: tuple, x: CArray) -> CArray:
    name = layer.activation.__name__
    if name == "linear":
        return x
    if name not in ACTIVATIONS:
        raise build_unsupported_error(layer)
    return program.compute_array(x.size, ACTIVATIONS[name].format(x.format_element()))


def _translate_dense(program: CProgram, layer: keras.Layer, shape: tuple, x: CArray) -> CArray:
    """Dense, or a Conv1D of width 1, which is the same."""
    kernel = np.asarray(layer.kernel)
    if kernel.shape[:-2] not in ((), (1,)) or shape[:-1] != x.shape[:-1]:
        raise build_unsupported_error(layer)
    bias = np.asarray(layer.bias) if layer.use_bias else None
    output = program.apply_affine(x, kernel.reshape(x.shape[-1], -1), bias)
    return _translate_activation(program, layer, shape, output)


def _translate_rescaling(program: CProgram, layer: keras.Layer, shape: tuple, x: CArray) -> CArray:
    width = x.shape[-1]
    scale, offset = (
        f"{program.add_constant(np.broadcast_to(value, width))}[i % {width}]"
        for value in (layer.scale, layer.offset)
    )
    return program.compute_array(x.size, f"{x.format_element()} * {scale} + {offset}")


def _build_elementwise_translator(operator: str) -> Translator:
    def translate_layer(
        program: CProgram, layer: keras.Layer, shape: tuple, *inputs: CArray
    ) -> CArray:
        if any(len(x.shape) != len(shape) for x in inputs):
            raise build_unsupported_error(layer)
        return program.compute_array(
            math.prod(shape), f" {operator} ".join(x.format_element(shape) for x in inputs)
        )

    return translate_layer


def _translate_concatenate(
    program: CProgram, layer: keras.Layer, shape: tuple, *inputs: CArray
) -> CArray:
    output, start = program.declare_array(math.prod(shape)), 0
    row = math.prod((1, *shape)[layer.axis :])
    for x in inputs:
        width = x.size * row // output.size
        program.add_loop(
            x.size, f"{output}[i / {width} * {row} + {start} + i % {width}] = {x.format_element()}"
        )
        start += width
    return output


def _translate_cropping(program: CProgram, layer: keras.Layer, shape: tuple, x: CArray) -> CArray:
    start = layer.cropping[0] * x.shape[1]
    return program.compute_array(math.prod(shape), f"{program.pack_rows(x)}[{start} + i]")


def pad_rows(program: CProgram, x: CArray, before: int, after: int) -> CArray:
    """Rows [count, width] with that many rows of zeros before and after them."""
    width = x.shape[1]
    output = program.compute_array(x.size + (before + after) * width, "0")
    program.add_loop(x.size, f"{output}[{before * width} + i] = {x.format_element()}")
    return output


def _translate_padding(program: CProgram, layer: keras.Layer, shape: tuple, x: CArray) -> CArray:
    return pad_rows(program, x, *layer.padding) if any(layer.padding) else x


def _translate_average(program: CProgram, layer: keras.Layer, shape: tuple, x: CArray) -> CArray:
    steps, width = x.shape
    return program.sum_columns(x.size, f"{x.format_element()} / {steps}", width)


def _translate_equalise(
    program: CProgram, layer: Equalise, shape: tuple, y: CArray, h: CArray
) -> CArray:
    energy = f"{h}[0] * {h}[0] + {h}[1] * {h}[1] + {layer.REGULARISATION}f"
    return program.compute_array(y.size, f"{format_conjugate_product(y, h)} / ({energy})")


def _translate_subspace(program: CProgram, layer: Subspace, shape: tuple, y: CArray) -> CArray:
    folded = layer.fold_weights()
    logits = program.apply_affine(y, folded.linear, folded.bias)
    if folded.quadratic is not None:
        program.accumulate_product(
            logits, program.compute_array(y.size, f"{y}[i] * {y}[i]"), folded.quadratic
        )
    if not layer.rank:
        return logits
    part = program.declare_array(logits.size)  # reused for each projection, to save stack space
    for projection in np.asarray(folded.projection):
        program.add_loop(part.size, f"{part}[i] = 0")
        program.accumulate_product(part, y, projection)
        program.add_loop(part.size, f"{logits}[i] += {part}[i] * {part}[i]")
    return logits


def _translate_adaptive_subspace(
    program: CProgram, layer: NoiseAdaptiveSubspace, shape: tuple, y: CArray
) -> CArray:
    count, (min_ratio, max_ratio) = layer.messages, NOISE_RATIO_RANGE
    residual = program.apply_affine(y, layer.linear, layer.constant)
    squares = program.compute_array(y.size, f"{y}[i] * {y}[i]")
    energy = program.apply_affine(squares, layer.quadratic, None)
    program.add_loop(count, f"{residual}[i] += {energy}[i % {energy.size}]")
    logits, part = (
        program.compute_array(count, f"{program.add_constant(layer.bias)}[i]"),
        program.declare_array(count),
    )
    tables = (np.asarray(each) for each in (layer.projection, layer.shift, layer.cost))
    for projection, shift, cost in zip(*tables, strict=True):
        program.add_loop(count, f"{part}[i] = {program.add_constant(shift)}[i]")
        program.accumulate_product(part, y, projection)
        program.add_loop(count, f"{residual}[i] -= {part}[i] * {part}[i]")
        program.add_loop(
            count, f"{logits}[i] -= {program.add_constant(cost)}[i] * {part}[i] * {part}[i]"
        )
    program.add_loop(
        count,
        f"{part}[i] = fminf(fmaxf({residual}[i] / {layer.freedom}, {min_ratio}f), {max_ratio}f)",
    )
    penalty = 2 * NOISE_ESTIMATE_PENALTY_NATS
    other = f"{residual}[i] / {part}[i] + {layer.freedom} * logf({part}[i]) + {penalty}f"
    program.add_loop(count, f"{logits}[i] -= 0.5f * fminf({residual}[i], {other})")
    return logits


def _translate_mixtures(
    program: CProgram, layer: MixtureDetector, shape: tuple, y: CArray
) -> CArray:
    """Adds the mixture's components one at a time, with a running log-sum-exp."""
    features = program.compute_array(
        5, f"i < 2 ? {y}[i] : i < 4 ? {y}[i - 2] * {y}[i - 2] : {y}[0] * {y}[1]"
    )
    first, *others = (
        program.apply_affine(features, *each) for each in zip(*layer.fold_weights(), strict=True)
    )
    for other in others:
        gap = f"expf(-fabsf({first}[i] - {other}[i]))"
        program.add_loop(first.size, f"{first}[i] = fmaxf({first}[i], {other}[i]) + log1pf({gap})")
    return first


def _translate_reshape(program: CProgram, layer: keras.Layer, shape: tuple, x: CArray) -> CArray:
    return program.pack_rows(x)


TRANSLATORS: dict[type, Translator] = {
    keras.layers.Activation: _translate_activation,
    keras.layers.Add: _build_elementwise_translator("+"),
    keras.layers.Concatenate: _translate_concatenate,
    keras.layers.Conv1D: _translate_dense,
    keras.layers.Cropping1D: _translate_cropping,
    keras.layers.Dense: _translate_dense,
    keras.layers.Flatten: _translate_reshape,
    keras.layers.GlobalAveragePooling1D: _translate_average,
    keras.layers.Multiply: _build_elementwise_translator("*"),
    keras.layers.Rescaling: _translate_rescaling,
    keras.layers.Reshape: _translate_reshape,
    keras.layers.Subtract: _build_elementwise_translator("-"),
    keras.layers.ZeroPadding1D: _translate_padding,
    Equalise: _translate_equalise,
    MixtureDetector: _translate_mixtures,
    NoiseAdaptiveSubspace: _translate_adaptive_subspace,
    Subspace: _translate_subspace,
}
