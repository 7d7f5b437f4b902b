"""The C form of the layers of frame modems. Each follows its layer's `call`, line by line."""

import math

import numpy as np

from e2e_keras.export.c_layers import pad_rows
from e2e_keras.export.c_program import (
    CArray,
    CProgram,
    Translator,
    format_conjugate_product,
    format_literal,
)
from e2e_keras.models.codebook import Codebook
from e2e_keras.schemes.single_carrier.networks import receiver
from e2e_keras.schemes.single_carrier.networks.layers import EDGE_SCALES, EdgeBias, Neighbours
from e2e_keras.schemes.single_carrier.networks.transmitter import PowerLimits

EPSILON = format_literal(receiver.EPSILON)


def _format_pair_sum(x: CArray) -> str:
    """Element i plus the other part of its complex number."""
    return f"({x}[i] + {x}[i ^ 1])"


def _format_pair_energy(x: CArray) -> str:
    """The energy of the complex number that element i belongs to."""
    return f"({x}[i] * {x}[i] + {x}[i ^ 1] * {x}[i ^ 1])"


def _drop_pilot_row(aligned: CArray) -> tuple[CArray, int]:
    """An aligned block without its pilot row, and the number of floats in each row."""
    instants, branches, _ = aligned.shape
    return CArray(f"({aligned} + {2 * branches})", (instants - 1, branches, 2)), 2 * branches


def _translate_codebook(
    program: CProgram, layer: Codebook, shape: tuple, messages: CArray
) -> CArray:
    table = layer(np.arange(layer.messages, dtype=np.int32)).numpy()
    width = table[0].size
    element = f"{program.add_constant(table)}[{width}L * {messages}[i / {width}] + i % {width}]"
    return program.compute_array(math.prod(shape), element)


def _translate_power_limits(
    program: CProgram, layer: PowerLimits, shape: tuple, x: CArray
) -> CArray:
    energy = format_literal(layer.energy)
    if layer.power == "block":
        energy = f"{program.sum_columns(x.size, f'{x}[i] * {x}[i]')}[0] / {x.shape[0]}"
    scale = program.compute_array(1, f"1 / sqrtf(fmaxf({energy}, 1))")
    symbols = program.compute_array(x.size, f"{x}[i] * {scale}[0]")
    if layer.peak is not None:
        peak = format_literal(layer.peak)
        peak_scale = f"{peak} / sqrtf(fmaxf({_format_pair_energy(symbols)}, {peak} * {peak}))"
        symbols = program.compute_array(x.size, f"{symbols}[i] * {peak_scale}")
    blocks = pad_rows(program, symbols._replace(shape=x.shape), layer.pilots, 0)
    if layer.pilots:
        program.add_loop(layer.pilots, f"{blocks}[2 * i] = 1")
    return blocks


def _translate_neighbours(program: CProgram, layer: Neighbours, shape: tuple, x: CArray) -> CArray:
    """The sliding windows are views of one padded copy, so wide windows cost no extra memory."""
    if not layer.reach:
        return x
    return pad_rows(program, x, layer.reach, layer.reach)._replace(step=x.shape[1])


def _translate_edge_bias(program: CProgram, layer: EdgeBias, shape: tuple, x: CArray) -> CArray:
    count, scales = x.shape[0], len(EDGE_SCALES)
    row = f"i / {2 * scales}"
    distance = f"(float)(i / {scales} % 2 ? {count - 1} - {row} : {row})"
    proximity = f"exp_or_zero(-{distance} / {program.add_constant(EDGE_SCALES)}[i % {scales}])"
    output = program.compute_array(x.size, x.format_element())
    program.accumulate_product(
        output, program.compute_array(2 * scales * count, proximity), layer.kernel
    )
    return output


def _translate_align(program: CProgram, layer: receiver.Align, shape: tuple, iq: CArray) -> CArray:
    antennas, length = math.prod(iq.shape[:-2]), iq.shape[-2]
    step, width = layer.branches // antennas, 2 * layer.branches
    offset = program.add_constant(layer.offset)

    def format_sample(first: int) -> str:
        """Element i of the instants from `first` on."""
        antenna, instant = f"i % {width} / {2 * step}", f"({first} + i / {width})"
        index = f"{antenna} * {2 * length} + {instant} * {2 * step} + i % {2 * step}"
        return f"({iq}[{index}] - {offset}[i % 2]) / {format_literal(layer.scale)}"

    output = program.compute_array(math.prod(shape), "0")
    first, end = max(layer.delay, 0), min(layer.delay + layer.pilots, length // step)
    if first < end:
        pilots = program.sum_columns((end - first) * width, format_sample(first), width)
        program.add_loop(width, f"{output}[i] = {pilots}[i] / {end - first}")
    program.add_loop(layer.symbols * width, f"{output}[{width} + i] = {format_sample(layer.start)}")
    return output


def _translate_demapper(
    program: CProgram, layer: receiver.Demapper, shape: tuple, points: CArray, log_precision: CArray
) -> list[CArray]:
    """Demaps one message at a time, so that only one message's likelihoods are in memory."""
    (count, axes), centres = points.shape, np.asarray(layer.centres)
    max_log_precision = format_literal(receiver.MAX_LOG_PRECISION)
    precision = program.compute_array(
        points.size,
        f"expf(fminf({log_precision.format_element(points.shape)}, {max_log_precision}))",
    )
    outputs = [program.declare_array(count * width) for width in (layer.bits, axes, 1)]
    table = program.add_constant(np.vstack([centres.T, centres.T**2]))
    arguments = [
        *outputs,
        program.declare_array(len(centres)),
        program.pack_rows(points),
        precision,
        table,
    ]
    sizes = [count, axes, format_literal(receiver.MIN_ODDS)]
    program.statements.append(f"demap({', '.join(map(str, arguments + sizes))});")
    return outputs


def _translate_initial_estimator(
    program: CProgram, layer: receiver.InitialChannelEstimator, shape: tuple, aligned: CArray
) -> list[CArray]:
    samples, width = _drop_pilot_row(aligned)
    mean = program.sum_columns(samples.size, f"{samples}[i] / {samples.shape[0]}", width)
    derotated = format_conjugate_product(mean, program.add_constant(layer.mean_symbol))
    direction = program.compute_array(
        width, f"{aligned}[i] + {derotated} + {program.add_constant(layer.mean_gain)}[i]"
    )
    square = f"{aligned}[i] * {aligned}[i] / {aligned.shape[0]}"
    power = _format_pair_sum(program.sum_columns(aligned.size, square, width))
    noise = format_literal(np.exp(layer.log_noise))
    signal = f"(fmaxf({power} - {noise}, 0.1f * {power}) + {EPSILON})"
    gain = f"{direction}[i] * sqrtf({signal} / ({_format_pair_energy(direction)} + {EPSILON}))"
    return [program.compute_array(width, gain), program.compute_array(1, noise)]


def _translate_em_estimator(
    program: CProgram, layer: receiver.EmChannelEstimator, shape: tuple, *inputs: CArray
) -> list[CArray]:
    aligned, gains, expected, energies = inputs
    (samples, width), pilots = _drop_pilot_row(aligned), format_literal(np.abs(layer.pilot_weight))
    product = format_conjugate_product(samples, expected, f"i / {width} * 2")
    correlation = program.sum_columns(samples.size, product, width)
    energy = f"({program.sum_columns(energies.size, energies.format_element())}[0] + {EPSILON})"
    fitted = program.compute_array(
        width, f"({correlation}[i] + {pilots} * {aligned}[i]) / ({energy} + {pilots})"
    )
    power = program.sum_columns(samples.size, f"{samples}[i] * {samples}[i]", width)
    residual = program.sum_columns(
        width, f"{power}[i] - {fitted}[i] * (2 * {correlation}[i] - {energy} * {fitted}[i])"
    )
    return [
        program.compute_array(
            width, f"{gains}[i] + {format_literal(layer.step)} * ({fitted}[i] - {gains}[i])"
        ),
        program.compute_array(1, f"fmaxf(2 * {residual}[0] / {samples.size}, {EPSILON})"),
    ]


def _translate_combine(
    program: CProgram, layer: receiver.MaximumRatioCombiner, shape: tuple, *inputs: CArray
) -> list[CArray]:
    aligned, gains, noise = inputs
    samples, width = _drop_pilot_row(aligned)
    energy = program.sum_columns(width, f"{gains}[i] * {gains}[i]")
    power = f"({energy}[0] + 0.1f * {noise}[0] + {EPSILON})"
    noise_weight, constant, relative = map(format_literal, np.exp(layer.log_mix))
    log_noise = f"logf({noise_weight} * {noise}[0] + {constant} + {relative} * {power})"
    weights = program.compute_array(width, f"{gains}[i] / {power}")
    return [
        program.compute_array(
            samples.size, format_conjugate_product(samples, weights, f"i % {width} / 2 * 2")
        ),
        program.compute_array(2, f"logf({power}) - (i ? 0 : {log_noise})"),
    ]


def _translate_residual_power(
    program: CProgram, layer: receiver.LogMeanSquaredError, shape: tuple, *inputs: CArray
) -> CArray:
    points, expected, energy = inputs
    count, axes = points.shape
    errors = program.compute_array(count, energy.format_element())
    error = (
        f"{points.format_element()} * ({points.format_element()} - 2 * {expected.format_element()})"
    )
    program.add_loop(points.size, f"{errors}[i / {axes}] += {error}")
    total = program.sum_columns(count, f"{errors}[i]")
    return program.compute_array(1, f"logf(fmaxf({total}[0] / {count}, {EPSILON}))")


TRANSLATORS: dict[type, Translator] = {
    Codebook: _translate_codebook,
    EdgeBias: _translate_edge_bias,
    Neighbours: _translate_neighbours,
    PowerLimits: _translate_power_limits,
    receiver.Align: _translate_align,
    receiver.EmChannelEstimator: _translate_em_estimator,
    receiver.MaximumRatioCombiner: _translate_combine,
    receiver.Demapper: _translate_demapper,
    receiver.InitialChannelEstimator: _translate_initial_estimator,
    receiver.LogMeanSquaredError: _translate_residual_power,
}
