"""What a standalone job script runs: its plan comes on standard input, and its own path as an argument."""

import sys

from shardline.backends.slurm.allocation import conduct

conduct(sys.stdin.buffer.read().decode(), *sys.argv[1:])
