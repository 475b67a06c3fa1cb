"""The run file as a whole."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from shardline.config.checkpoint import Checkpoint
from shardline.config.data import Data
from shardline.config.log import Log
from shardline.config.model import Model
from shardline.config.optimizer import Optimizer
from shardline.config.resources import Resources
from shardline.config.schedule import Schedule
from shardline.config.train import Eval, Guard, Train
from shardline.config.values import Count, Section, Whole

VERSION = 1


class Run(Section):
    """A Shardline run file."""

    version: Count = VERSION
    """The version of the run-file format."""
    name: str = ""
    """The run's name. The default is the file's name without its ending."""
    run_dir: str = ""
    """The folder that holds all of the run's state. The default is `runs/<name>` beside the file."""
    seed: Whole = 42
    """Decides the initial weights, the sample order and dropout."""
    model: Model
    """What is trained."""
    tokenizer: str | None = None
    """`bytes`, a hub name, a folder or a tokenizer.json. The default is the pretrained model's."""
    data: Data
    """What it is trained on."""
    optimizer: Optimizer = Field(default_factory=Optimizer)
    """How the weights are updated."""
    schedule: Schedule = Field(default_factory=Schedule)
    """How the learning rate changes."""
    train: Train
    """How long to train, and how the work is laid out."""
    log: Log = Field(default_factory=Log)
    """What is recorded, and where."""
    eval: Eval = Field(default_factory=Eval)
    """Scoring the validation set."""
    guard: Guard = Field(default_factory=Guard)
    """What happens when something goes wrong."""
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    """When the run is saved, and what is kept."""
    resources: Resources = Field(default_factory=Resources)
    """What the run needs from a machine or cluster."""

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > VERSION:
            raise ValueError(f"this Shardline reads run files up to version {VERSION}; upgrade it")
        return version

    @field_validator("name")
    @classmethod
    def _folder_name(cls, name: str) -> str:
        if re.search(r"[/\x00-\x1f\x7f]", name) or name in (".", "..") or len(name.encode()) > 200:
            raise ValueError("expected one line of at most 200 bytes with no slash, since it names a folder")
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.schedule.min_lr > self.optimizer.lr:
            raise ValueError(
                f"schedule.min_lr ({self.schedule.min_lr:g}) is above optimizer.lr ({self.optimizer.lr:g}); "
                "lower it"
            )
        marks = (*self.checkpoint.every, self.checkpoint.milestones, self.checkpoint.export)
        if "shard" in marks and self.data.shuffle == "global":
            raise ValueError(
                "a checkpoint after each shard needs the files in their order; set data.shuffle: shard"
            )
        wants_scores = self.eval.every or self.eval.samples or self.eval.at_start
        if self.data.validation is None and wants_scores and not self.eval.prompts:
            raise ValueError("eval needs data.validation: name held-out files, or a fraction such as 0.01")
        return self
