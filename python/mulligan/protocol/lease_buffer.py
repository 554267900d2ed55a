from mulligan.protocol.gate import LeaseBuffer, Tally

__all__ = ["LeaseBuffer", "Tally"]
