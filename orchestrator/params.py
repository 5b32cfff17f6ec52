"""Markers for a task's parameters, used as `Annotated[int, When(method="lora")]`.

Bounds come from the `annotated_types` package: `Annotated[int, Ge(1)]`.
"""

from dataclasses import dataclass, field
from typing import Any

__all__ = [
    "Batch",
    "Context",
    "Free",
    "GivesUp",
    "Model",
    "Size",
    "Source",
    "Template",
    "WeightsOf",
    "When",
    "WithRanks",
]


@dataclass(frozen=True)
class Model:
    """A preset, a folder or a Hugging Face id. It is checked and fetched up front; the task gets a local folder."""


@dataclass(frozen=True)
class WeightsOf:
    """`pretrained` or `random`. None becomes `pretrained` if the model in the named parameter has weights."""

    model: str


@dataclass(frozen=True)
class Context:
    """A length in tokens. A search stops at the named model's limit, less the parameter `less`.

    It is null for a model that reads no text.
    """

    model: str
    less: str | None = None


@dataclass(frozen=True)
class WithRanks:
    """What None becomes when `world_size` is above 1."""

    value: str


@dataclass(frozen=True)
class Size:
    """A larger value never needs less memory, which is what `--prune` relies on."""


@dataclass(frozen=True)
class Batch:
    """How many examples are worked on at once. `plan` searches it unasked.

    `accumulation` names the parameter that counts the batches of one step, and `update` the stage that follows them.
    """

    accumulation: str | None = None
    update: str | None = None


@dataclass(frozen=True, init=False)
class Free:
    """Values that all give the same result, the one that needs least memory first. `plan` chooses among them unasked.

    Beside `WithRanks`, it does so only for several ranks.
    """

    values: tuple[Any, ...]

    def __init__(self, *values: Any) -> None:
        object.__setattr__(self, "values", values)


@dataclass(frozen=True)
class GivesUp:
    """Values that save memory at a price, each with what it gives up. Where nothing fits, `plan` tries the first."""

    prices: dict[Any, str] = field(hash=False)
    unasked: bool = True  # False keeps `plan` from trying any that the user has not listed


@dataclass(frozen=True)
class Source:
    """A file of code that the task runs. It must exist, and it travels to other nodes with the modules beside it."""


@dataclass(frozen=True)
class Template:
    """Text with `{name}` fields, in a task with `**kwargs`: every extra parameter must appear as a field.

    `own` names the fields that the task fills in itself. `yields` names parameters of the task that a field may take
    for itself: such a one then holds any value, and the task must treat it as it does an extra parameter.
    """

    own: tuple[str, ...] = ()
    yields: tuple[str, ...] = ()


class When:
    """The parameter applies only if other parameters have these values (one, or a tuple of them).

    Otherwise its column is null and the task gets its default.
    """

    def __init__(self, **values: Any) -> None:
        self.values = {name: list(v) if isinstance(v, tuple | list) else [v] for name, v in values.items()}
