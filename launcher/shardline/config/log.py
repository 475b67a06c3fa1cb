"""The `log` section."""

from shardline.config.values import Count, Section


class Log(Section):
    every: Count = 10
    """Steps between lines of metrics.jsonl. The first and last steps are always logged."""
    layers: bool = False
    """Print the parameters of each layer at the start."""
    gradients: bool = False
    """Log each layer's gradient statistics to TensorBoard."""
    tensorboard: bool = True
    """Write the curves to `tensorboard/` in the run folder."""
