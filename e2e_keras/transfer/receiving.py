"""Recover a file from one or more recordings, report the signal's quality, and diagnose faults."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from e2e_keras.errors import UserError
from e2e_keras.iq.raw import Samples
from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transfer.assembly import FileAssembler, PartialFile
from e2e_keras.transfer.header import compute_digest
from e2e_keras.transfer.outer_code import get_outer_code
from e2e_keras.transfer.reader import DecodedGroup, GroupReader
from e2e_keras.transfer.store import GroupStore
from e2e_keras.transfer.stream import SampleStream

if TYPE_CHECKING:
    from e2e_keras.waveform.conversion import Conversion

SNR_TOLERANCE_DB = 1.0  # below the training SNR, beyond which the signal is reported as weak


class InputRecording(NamedTuple):
    open_chunks: Callable[[], Generator[Samples]]
    is_live: bool = False  # it can be read only once
    # Recorded samples per sent sample. Later ones are tried while no burst has been found.
    decimations: Sequence[float] = (1.0,)
    carrier: float = 0.0  # the signal's centre, in cycles per recorded sample


class _Attempt(NamedTuple):
    reader: GroupReader
    excerpt: Samples
    group_count: int  # that were found, decoded or not
    conversion: Conversion | None

    @property
    def intact_count(self) -> int:
        return self.reader.burst_modem.statistics.intact_count if self.reader.burst_modem else 0


class FileReceiver:
    """`file_storage` and `group_storage` are temporary files."""

    def __init__(
        self, transceiver: Transceiver, file_storage: BinaryIO, group_storage: BinaryIO
    ) -> None:
        self._transceiver, self._store = transceiver, GroupStore(group_storage)
        self.assembler = FileAssembler(file_storage)
        self._attempt: _Attempt  # the best one on the latest recording

    def read_recording(self, recording: InputRecording) -> None:
        """Once a recording has held a file, later recordings only fill its gaps."""
        accepts_new_files = self.assembler.best_file is None
        attempts: list[_Attempt] = []
        self.assembler.has_rejected_complete_file = False
        for conversion in self._iterate_conversions(recording, attempts):
            attempts.append(self._decode_chunks(recording, conversion, accepts_new_files))
            if self.assembler.is_complete or recording.is_live:
                break
        attempts = attempts[-1:] if self.assembler.is_complete else attempts
        self._attempt = max(attempts, key=lambda each: (each.group_count, each.intact_count))

    def _iterate_conversions(
        self, recording: InputRecording, attempts: list[_Attempt]
    ) -> Iterator[Conversion | None]:
        """The stated conversions, then a blind estimate. The caller appends to `attempts`."""
        for decimation in recording.decimations:
            if decimation == 1 and not recording.carrier:
                yield None
            else:
                from e2e_keras.waveform.conversion import Conversion  # Numba is slow to load

                yield Conversion(decimation, recording.carrier)
            if attempts[-1].group_count:
                break
        if waveform := self._transceiver.waveform:
            from e2e_keras.waveform.diagnosis import estimate_conversion

            if estimate := estimate_conversion(attempts[0].excerpt, waveform):
                first = attempts[0].conversion
                yield first.append_conversion(estimate) if first else estimate

    def _decode_chunks(
        self, recording: InputRecording, conversion: Conversion | None, accepts_new_files: bool
    ) -> _Attempt:
        chunks, group_count = recording.open_chunks(), 0
        stream = SampleStream(conversion.convert_chunks(chunks) if conversion else chunks)
        reader = get_outer_code(self._transceiver).build_reader(self._transceiver, self._store)

        def iterate_groups() -> Iterator[DecodedGroup]:
            nonlocal group_count
            while not self.assembler.is_complete and stream.start_pass():
                for group in reader.iterate_groups(stream):
                    group_count += 1
                    yield group

        with closing(chunks):
            self.assembler.add_groups(iterate_groups(), reader.has_closing_burst, accepts_new_files)
        return _Attempt(reader, stream.get_excerpt(), group_count, conversion)

    def count_uses(self, file: PartialFile) -> int:
        return self._attempt.reader.count_uses(file.header)

    def describe_signal(self) -> str | None:
        """A sentence on the latest recording's SNR, offsets and code margin, if any is known."""
        reader, conversion, clauses = self._attempt.reader, self._attempt.conversion, []
        if reader.burst_modem and self._attempt.intact_count:
            from e2e_keras.waveform.synchroniser import describe_synchronisation

            clauses.append(
                describe_synchronisation(reader.burst_modem.statistics.compute_medians())
            )
        if reader.margin < math.inf:
            clauses.append(
                f"a margin of {reader.margin:.2f} bits per message over the code's threshold"
            )
        if conversion and self._attempt.group_count:
            clauses.append(conversion.describe_steps())
        return f"Measured: {'; '.join(clauses)}." if clauses else None

    def diagnose_signal(self, trained_snr_db: float | None) -> str | None:
        """The latest recording's fault as a clause, or None if none is found."""
        from e2e_keras.waveform import diagnosis

        transceiver, modem = self._transceiver, self._attempt.reader.burst_modem
        samples = self._attempt.excerpt
        if not modem:
            is_symbol_spaced = transceiver.received_length == transceiver.length
            return diagnosis.diagnose_oversampling(samples) if is_symbol_spaced else None
        if not self._attempt.intact_count:
            return diagnosis.diagnose_fault(samples, modem.waveform) or (
                "the signal has the right sample rate and carrier, but no complete burst was found "
                "in it: it is too weak, is truncated, or was not made by send with this model"
            )
        snr_db = modem.statistics.compute_medians()["snr_db"]
        if fault := diagnosis.diagnose_low_snr(samples, modem.waveform):
            return fault
        if trained_snr_db is not None and snr_db < trained_snr_db - SNR_TOLERANCE_DB:
            return (
                f"the signal is too weak: its SNR is {snr_db:z.1f} dB, and was "
                f"{trained_snr_db:z.1f} dB in training; raise the power, or send at a lower --rate"
            )
        return None

    def require_file(self, fault: str | None = None) -> PartialFile:
        """The best file, checked against its hash if it is complete. `fault` explains a failure."""
        if file := self.assembler.best_file:
            if (
                not file.lost_ranges
                and compute_digest(file.iterate_content()) != file.header.digest
            ):
                raise UserError("the file does not match its hash; did it change as it was sent?")
            return file
        if fault:
            raise UserError(f"nothing could be read from the recording; {fault}")
        if self._attempt.reader.unread_burst_count:
            raise UserError(
                "the recording holds bursts that this model cannot read: it was made with another "
                "model, or the link is far worse than in training"
            )
        raise UserError(
            "the recording holds no bursts with this model's block length: it was not made by "
            "send, was made with another model, or has a sample format that does not match "
            "its file extension"
        )
