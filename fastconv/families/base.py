"""What a model family is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

from fastconv.planning.dialect import Dialect
from fastconv.planning.infer_sizes import Headers, survey
from fastconv.planning.model import Config, Model
from fastconv.planning.table import Table
from fastconv.settings.fields import as_config
from fastconv.settings.values import Settings


@dataclass
class Family(ABC):
    """Most are a `Decoder`, a `Multimodal` around one, or `Measured` from their tensors.

    model_types: The `model_type` or `_class_name` of its configs.
    dialects: How it differs in each format, whatever its config. Its models' blocks may add to these.
    tables: Whole tables by format, if it is known by its tensors' names. No other format holds such a family.
    sample: A small config with its usual features, by which to ask what formats hold it.
    exhaustive: Whether every sound checkpoint of its types fits its table, so that one which does not is damaged.
        Otherwise such a checkpoint may still go from `hf` to `hf`, as a model without a table does.
    """

    name: str
    _: KW_ONLY
    model_types: Sequence[str] = ()
    dialects: Mapping[str, Dialect] = field(default_factory=dict)
    tables: Mapping[str, Table] = field(default_factory=dict)
    sample: Config | None = None
    exhaustive: bool = False

    @abstractmethod
    def describe(self, config: Config, origin: object, headers: Headers) -> Model:
        """Checks a config, and returns the model that it stands for. `origin` is where the config came from."""

    @cached_property
    def sample_model(self) -> Model:
        return self.describe(self.sample or {}, self.name, Headers(self.name))

    def config_for(self, settings: Settings) -> Config:
        """As much of the settings as its config can say, in the fields that its sample's blocks have."""
        return {"model_type": self.model_types[0]} | as_config(self.sample_model.statement.fields, settings)

    def is_named_by(self, config: Config) -> bool:
        return any(config.get(name) in tuple(self.model_types) for name in ("model_type", "_class_name"))

    def share_of(self, headers: Headers) -> float:
        """How much of a checkpoint its tables account for, from 0 to 1."""
        return survey(self.tables[headers.table], headers).share if headers.table in self.tables else 0
