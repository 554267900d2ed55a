"""Keeps TCP connections between nodes alive across a dump, a restore and a change of address."""
