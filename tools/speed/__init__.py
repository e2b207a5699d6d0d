"""The benchmark: networks, probes that measure on them, and rows that compare the probes."""
