"""The `resources` section."""

from shardline.config.values import Count, Section


class Resources(Section):
    nodes: Count = 1
    """The number of machines."""
    per_node: Count | None = None
    """Ranks on each node, one per GPU. The default is all its GPUs, or 1 without any."""
