"""The freeze, gate and commit protocol, checked over every interleaving, and its parts one by one."""
