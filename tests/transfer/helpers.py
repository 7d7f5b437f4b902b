"""Send and receive files in memory."""

import io

import numpy as np

from e2e_keras.errors import UserError
from e2e_keras.transfer.outer_code import get_outer_code
from e2e_keras.transfer.receiving import FileReceiver, InputRecording
from e2e_keras.transfer.request import SendRequest


def raise_no_run():
    raise UserError("there is no run")


def build_transmission(modem, file, rate, depth=1, byte_ranges=None):
    request = SendRequest(file, raise_no_run, rate, depth, byte_ranges)
    return get_outer_code(modem).build_transmission(request, modem)


def send_file(modem, data, *arguments, **options):
    transmission = build_transmission(modem, io.BytesIO(data), *arguments, **options)
    samples = np.concatenate(list(transmission.chunks))
    step = modem.waveform.samples_per_symbol if modem.waveform else 1
    assert len(samples) == transmission.use_count * step
    return samples


def read_recordings(modem, *recordings):
    """An array is read as a file, and an iterable of chunks as a live stream."""
    receiver = FileReceiver(modem, io.BytesIO(), io.BytesIO())
    for recording in recordings:
        is_live = not isinstance(recording, np.ndarray)
        chunks = recording if is_live else np.array_split(recording, 7)
        receiver.read_recording(
            InputRecording(lambda chunks=chunks: (each.astype("c8") for each in chunks), is_live)
        )
    return receiver


def receive_file(modem, *recordings):
    """The bytes, with zeros where they were lost, and the lost ranges."""
    file = read_recordings(modem, *recordings).require_file()
    return b"".join(file.iterate_content()), file.lost_ranges
