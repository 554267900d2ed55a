"""What describes one job: its settings, machine, command, folder, journal and build."""
