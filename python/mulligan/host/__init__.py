"""Plain facts of this Linux host: processes, memory, disks and time. Nothing here knows of jobs."""
