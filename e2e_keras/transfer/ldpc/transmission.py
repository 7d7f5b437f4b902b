"""Encode a file as groups of bursts."""

from dataclasses import replace

from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transfer.header import MAX_DEPTH
from e2e_keras.transfer.ldpc import rate
from e2e_keras.transfer.ldpc.carrier import BurstCarrier
from e2e_keras.transfer.ldpc.shaped import ShapedCarrier
from e2e_keras.transfer.ldpc.unshaped import UnshapedCarrier
from e2e_keras.transfer.request import SendRequest, Transmission


def build_carrier(transceiver: Transceiver) -> BurstCarrier:
    return (ShapedCarrier if transceiver.waveform else UnshapedCarrier)(transceiver)


def build_transmission(request: SendRequest, transceiver: Transceiver) -> Transmission:
    carrier, (size, digest) = build_carrier(transceiver), request.measure_file()
    log = request.load_measurement(rate.load_gmi_log)
    depths = [request.depth] if request.depth else range(1, MAX_DEPTH + 1)
    first = replace(
        rate.choose_plan(log, carrier.capacity, size, depths, request.rate), digest=digest
    )
    bursts = (
        burst
        for header in request.iterate_groups(first)
        for burst in header.encode_group(request.read_content(header))
    )
    use_count = carrier.count_uses(sum(header.depth for header in request.iterate_groups(first)))
    byte_count = sum(len(header.byte_range) for header in request.iterate_groups(first))
    return Transmission(carrier.send_bursts(bursts), use_count, byte_count, first.rate, first.depth)
