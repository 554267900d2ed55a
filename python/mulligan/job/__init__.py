"""What describes one job: its settings, machine, command, journal and build."""
