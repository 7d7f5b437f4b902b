"""Encode a file as groups of bursts, followed by a closing burst."""

from collections.abc import Iterator

import numpy as np

from e2e_keras.errors import UserError
from e2e_keras.iq.raw import Samples
from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transfer.reed_solomon import group, marker
from e2e_keras.transfer.reed_solomon.error_model import ErrorModel
from e2e_keras.transfer.reed_solomon.group import ReedSolomonHeader
from e2e_keras.transfer.reed_solomon.rate import choose_plan, count_parity_bytes
from e2e_keras.transfer.request import SendRequest, Transmission


def build_transmission(request: SendRequest, transceiver: Transceiver) -> Transmission:
    rate, depth, bits, length = request.rate, request.depth, transceiver.bits, transceiver.length
    (size, digest), max_depth = request.measure_file(), group.get_max_depth(length)
    if depth and depth > max_depth:
        raise UserError(f"--depth may be up to {max_depth} with blocks this long; got {depth}")
    if not (rate and depth) and (model := request.load_measurement(ErrorModel.from_run)):
        rate, depth = choose_plan(model, size, [depth] if depth else range(1, max_depth + 1), rate)
    assert rate is not None
    first = ReedSolomonHeader(
        bits, count_parity_bytes(rate), file_size=size, depth=depth or 1, digest=digest
    )
    codebook = transceiver.encode(np.arange(2**bits))
    preamble = np.concatenate([marker.build_messages(codebook), group.build_training(bits)])

    def iterate_bursts() -> Iterator[Samples]:
        for header in request.iterate_groups(first):
            payloads = header.encode_payload(request.read_content(header))
            for index, payload in enumerate(payloads.reshape(header.depth, -1)):
                parts = [preamble, header.get_sibling(index).encode_header(), payload]
                yield codebook.take(np.concatenate(parts), axis=0).ravel()
        yield codebook[np.append(preamble, first.closing.encode_header())].ravel()

    block_count = first.closing.block_count
    block_count += sum(each.depth * each.block_count for each in request.iterate_groups(first))
    chunks, use_count = iterate_bursts(), block_count * length
    if transceiver.waveform:
        from e2e_keras.transfer.burst_modem import BurstModem  # Numba is slow to load

        modem = BurstModem(transceiver.waveform, length)
        chunks = modem.modulate_bursts(modem.split_bursts(chunks, codebook))
        use_count = modem.count_uses(block_count)
    byte_count = sum(len(header.byte_range) for header in request.iterate_groups(first))
    return Transmission(chunks, use_count, byte_count, rate, first.depth)
