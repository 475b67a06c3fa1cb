"""Docker or Podman: the run in the image, on this machine and in the foreground, for debugging."""

from shardline.backends.docker.launch import submit

__all__ = ["submit"]
