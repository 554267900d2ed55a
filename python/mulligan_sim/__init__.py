"""A simulated GPU behind the vendor's C interfaces, with real numbers. See `docs/simulator.md`."""
