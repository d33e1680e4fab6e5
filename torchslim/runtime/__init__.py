"""Where a job runs: devices, precision, threads, processes and signals."""
