"""Seeds, progress, time, threads, ranks, fingerprints and errors, which every layer uses."""
