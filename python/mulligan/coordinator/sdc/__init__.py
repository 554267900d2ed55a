"""Silent data corruption: what the checksums show, and whether the hardware is at fault."""
