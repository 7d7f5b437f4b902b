"""Files as framed IQ recordings, and back. docs/transfer.md describes the burst formats."""
