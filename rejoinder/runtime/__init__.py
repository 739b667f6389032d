"""What every job needs from the machine: devices, processes, files and logs."""
