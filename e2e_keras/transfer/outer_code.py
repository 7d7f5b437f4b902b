"""Select the outer code for a model."""

from collections.abc import Callable
from typing import NamedTuple

from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transfer.reader import GroupReader
from e2e_keras.transfer.reed_solomon import reader, transmission
from e2e_keras.transfer.request import SendRequest, Transmission
from e2e_keras.transfer.store import GroupStore


class OuterCode(NamedTuple):
    build_transmission: Callable[[SendRequest, Transceiver], Transmission]
    build_reader: Callable[[Transceiver, GroupStore], GroupReader]


def get_outer_code(transceiver: Transceiver) -> OuterCode:
    if transceiver.frame == 1:
        return OuterCode(transmission.build_transmission, reader.ReedSolomonReader)
    from e2e_keras.transfer.ldpc.reader import LdpcReader  # Numba is slow to load
    from e2e_keras.transfer.ldpc.transmission import build_transmission

    return OuterCode(build_transmission, LdpcReader)
