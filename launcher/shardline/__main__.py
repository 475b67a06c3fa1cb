"""`python -m shardline`, for jobs that know their interpreter but not their PATH."""

from shardline.cli.app import main

main()
