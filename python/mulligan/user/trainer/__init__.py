"""The part of user mode that runs inside the script's process."""
