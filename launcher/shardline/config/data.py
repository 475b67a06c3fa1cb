"""The `data` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, field_validator, model_validator

from shardline.config.values import NUMBER, TEXT, Count, Section, Whole, listed, schema


class Source(Section):
    path: str
    """A file, folder or glob."""
    weight: float | None = Field(None, gt=0)
    """This source's share of the samples, relative to the others' weights."""
    text_key: str | None = None
    """This source's text field, where it differs from `data.text_key`."""


class Fields(Section):
    instruction: str | None = None
    """The records' name for `instruction`."""
    input: str | None = None
    """The records' name for `input`, which is joined to the instruction."""
    output: str | None = None
    """The records' name for `output`, the answer to an instruction."""
    prompt: str | None = None
    """The records' name for `prompt`."""
    completion: str | None = None
    """The records' name for `completion`, the answer to a prompt."""
    messages: str | None = None
    """The records' name for `messages`, a list of turns."""
    role: str | None = None
    """A turn's name for `role`."""
    content: str | None = None
    """A turn's name for `content`."""
    system: str | None = None
    """The records' name for `system`, an optional system prompt."""

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        shapes = [
            self.instruction or self.input or self.output,
            self.prompt or self.completion,
            self.messages,
        ]
        if sum(map(bool, shapes)) > 1:
            raise ValueError(
                "name the fields of one shape: instruction/input/output, prompt/completion or messages"
            )
        return self


class Instructions(Section):
    fields: Fields = Field(default_factory=Fields)
    """Field names that differ from the usual ones, such as `{prompt: question, completion: answer}`."""
    template: str | None = None
    """A Jinja chat template, in place of the tokenizer's. It is saved with the exported tokenizer."""
    loss: Literal["answers", "all"] = "answers"
    """Train on the answers and their end-of-turn tokens, or on every token."""
    separator: str = "\n\n"
    """What joins an instruction and its input. Write a tab as `\\t` and a line break as `\\n`."""
    eos: bool = False
    """End each example with the end-of-text token, after the last end of turn."""
    max_prompt: Count | None = None
    """Tokens kept of the prompt, when an example is longer than `max_prompt` plus `max_answer`."""
    max_answer: Count | None = None
    """Tokens kept of the answer in that case. With one limit set, the other is the rest of the sample."""
    pack: bool = True
    """Put a step's short examples side by side, with no attention between them. `false` pads each."""

    @field_validator("separator")
    @classmethod
    def _unescaped(cls, separator: str) -> str:
        """YAML reads these escapes only in double quotes."""
        return separator.replace("\\t", "\t").replace("\\n", "\n")


def _section_or_switch(value: Any) -> Any:
    word = str(value).lower()
    return {} if word in ("true", "yes", "on") else None if word in ("false", "no", "off") else value


def _sources(value: Any) -> list[Any]:
    return [{"path": item} if isinstance(item, str) else item for item in listed(value)]


def is_fraction(value: Any) -> bool:
    return isinstance(value, int | float | str) and bool(re.fullmatch(rf"-?{NUMBER}%?", str(value)))


def _validation(value: Any) -> float | list[str]:
    if is_fraction(value):
        text = str(value)
        fraction = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 < fraction < 1:
            return fraction
    elif value and all(isinstance(item, str) for item in listed(value)):
        return [str(item) for item in listed(value)]
    raise ValueError("expected files, or a fraction of the training data between 0 and 1")


class Data(Section):
    train: Annotated[
        list[Source], Field(min_length=1), BeforeValidator(_sources), schema(TEXT, {"type": "array"})
    ]
    """A file, folder or glob, or a list of them or of `{path, weight}`."""
    validation: (
        Annotated[float | list[str], PlainValidator(_validation), schema(TEXT, {"type": ["number", "array"]})]
        | None
    ) = None
    """Held-out files, or a fraction of `train` to hold out, such as 0.01."""
    seq_len: Count
    """Tokens that the model sees per sample."""
    shuffle: Literal["global", "shard", "none"] = "global"
    """`shard` takes the files in natural order and shuffles inside each."""
    format: Literal["auto", "bin", "npy", "pt", "jsonl", "json", "parquet", "text"] = "auto"
    """What the files hold. `auto` goes by their endings."""
    max_files: Count | None = None
    """Take only the first files of each entry of `train`, in natural order."""
    dtype: Literal["uint16", "uint32"] | None = None
    """The tokens' type in raw .bin files. The default is the smaller one that holds the vocabulary."""
    pad_id: Whole | None = None
    """A token id in ready-made tokens that is never a target."""
    start_shard: Count = 1
    """Begin at this shard (from 1), and at that point of the schedule."""
    text_key: str = "text"
    """The field or column that holds a document's text."""
    min_chars: Count = 1
    """Leave out documents with fewer characters."""
    documents: Literal["pack", "split"] = "pack"
    """`pack` joins the documents into full samples. `split` cuts each into pieces, and pads its last one."""
    special_tokens: bool = True
    """End each document with the end-of-text token, and begin it with BOS if the tokenizer adds one."""
    eos_token: str | None = None
    """The end-of-text token, such as `</s>`, in place of the one that the tokenizer names."""
    skip_bad_lines: bool = False
    """Skip and count malformed lines and records. Otherwise the first one is an error."""
    instructions: Annotated[
        Instructions | None,
        BeforeValidator(_section_or_switch),
        Field(json_schema_extra=lambda declared: declared["anyOf"].append({"type": "boolean"})),
    ] = None
    """Read the records as prompts and answers: `true`, or the keys below."""
    cache: str | None = None
    """The folder for tokenized text, which every node must see. The default is beside the run folder."""

    @property
    def weighted(self) -> bool:
        return self.train[0].weight is not None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give a weight to every entry of train, or to none")
        if self.start_shard > 1 and self.shuffle == "global":
            raise ValueError("start_shard needs the files in their order; set shuffle: shard")
        if self.start_shard > 1 and self.weighted and len(self.train) > 1:
            raise ValueError("start_shard has no meaning in a weighted mix; remove it or the weights")
        if examples := self.instructions:
            for key in ("documents", "min_chars", "text_key", "special_tokens", "pad_id", "dtype"):
                if getattr(self, key) != Data.model_fields[key].default:
                    raise ValueError(f"{key} does not apply to instructions; remove it")
            if (examples.max_prompt or 1) + (examples.max_answer or 1) > self.seq_len + 1:
                raise ValueError(
                    f"max_prompt and max_answer exceed seq_len ({self.seq_len}); lower them or raise it"
                )
        return self
