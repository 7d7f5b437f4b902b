"""Collect the bursts of a recording into groups, and decode them."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from e2e_keras.core.units import Floats
from e2e_keras.evaluation.gmi.code_rate import compute_required_gmi
from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transfer.ldpc import identification
from e2e_keras.transfer.ldpc.group import HEADER_LENGTHS, LdpcHeader
from e2e_keras.transfer.ldpc.transmission import build_carrier
from e2e_keras.transfer.reader import DecodedGroup, GroupReader
from e2e_keras.transfer.store import MAX_UNIDENTIFIED_BURSTS, GroupStore
from e2e_keras.transfer.stream import SampleStream


class LdpcReader(GroupReader):
    def __init__(self, transceiver: Transceiver, store: GroupStore) -> None:
        self._carrier, self._store = build_carrier(transceiver), store
        self.burst_modem = self._carrier.burst_modem
        self._latest: LdpcHeader | None = None  # of the latest burst that was identified
        self._group: LdpcHeader | None = None  # the first header of the group being collected
        self._payloads: Floats  # that group's LLRs, [depth, messages, bits]
        self._decoded: deque[LdpcHeader] = deque(maxlen=8)  # whose further readings are skipped
        self._has_new_unidentified = True

    def count_uses(self, header: LdpcHeader) -> int:
        return self._carrier.count_uses(header.group_count * header.depth)

    def iterate_groups(self, stream: SampleStream) -> Iterator[DecodedGroup]:
        snapshot = None
        for reading in self._carrier.receive_bursts(stream):
            if stream.is_idle and not reading.is_intact and not snapshot:
                snapshot = self._store.unidentified.copy(), self.unread_burst_count
            for header, llr in self._identify_bursts(reading.llr):
                yield from self._add_burst(header, llr)
            # A damaged burst starts a search, which may never end on a live stream.
            group = self._group
            if group and not reading.is_intact and group.byte_range.stop == group.file_size:
                yield from self._flush_group()
        yield from self._flush_group()
        if snapshot:  # the next pass reads those samples again, and replaces their readings
            self._store.unidentified, self.unread_burst_count = snapshot
        if not stream.is_idle:
            self.unread_burst_count += self._carrier.unread_marker_count

    def _identify_bursts(self, llr: Floats) -> Iterator[tuple[LdpcHeader, Floats]]:
        """`llr` and any earlier readings that can now be identified, each with its header."""
        if not llr.any():
            return
        unidentified, latest = self._store.unidentified, self._latest
        lengths = dict.fromkeys(([latest.header_length] if latest else []) + list(HEADER_LENGTHS))
        # Until this recording gives a header, the groups that earlier ones lost are the candidates.
        neighbours = [latest] if latest else self._store.headers[:MAX_UNIDENTIFIED_BURSTS]
        inferences = (identification.infer_header(llr, each) for each in neighbours)
        header = LdpcHeader.from_llr(llr, lengths) or next(filter(None, inferences), None)
        neighbour = header
        if not header:
            unidentified.append(llr)
            self.unread_burst_count += 1
            self._has_new_unidentified = True
            # Combining is slow, and is needed only until one header allows the others' inference.
            if not neighbours and self.unread_burst_count <= MAX_UNIDENTIFIED_BURSTS:
                combinations = identification.iterate_combinations(list(unidentified))
                headers = (LdpcHeader.from_llr(each, lengths) for each in combinations)
                neighbour = next(filter(None, headers), None)
        if neighbour and self._has_new_unidentified:
            self._has_new_unidentified = False
            for earlier in [unidentified.popleft() for _ in range(len(unidentified))]:
                if inferred := identification.infer_header(earlier, neighbour):
                    yield inferred, earlier
                else:
                    unidentified.append(earlier)
        self._latest = neighbour or latest
        if header:
            yield header, llr

    def _add_burst(self, header: LdpcHeader, llr: Floats) -> Iterator[DecodedGroup]:
        if (group := header.get_sibling(0)) in self._decoded:
            return
        payload = header.extract_payload(identification.mask_invalid_parts(llr, header))
        if group != self._group:
            yield from self._flush_group()
            empty = np.zeros((header.depth, *payload.shape), np.float32)
            self._group, self._payloads = group, self._store.load_arrays(group).get(None, empty)
        if (earlier := self._payloads[header.burst_index]).any():
            payload = identification.merge_llrs(earlier, payload)
        self._payloads[header.burst_index] = payload
        if header.burst_index == header.depth - 1:
            yield from self._flush_group()

    def _flush_group(self) -> Iterator[DecodedGroup]:
        """Decode the current group. If that fails, store it for later readings to complete."""
        group, self._group = self._group, None
        if group is None:
            return
        is_decodable = np.count_nonzero(self._payloads) > group.rate * self._payloads.size
        if decoded := is_decodable and group.decode_payload(self._payloads):
            content, gmi = decoded
            threshold = compute_required_gmi(group.rate, group.mapping.code.n)
            self.margin = min(self.margin, (gmi - threshold) * group.burst_capacity.bits)
            self._decoded.append(group)
            yield group, content
        else:
            self._store.save_array(group, None, self._payloads)
            yield group, None
