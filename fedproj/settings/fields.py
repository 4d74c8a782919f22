"""The declaration of a setting, and the base classes of the groups that own settings."""

import enum
from collections.abc import Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedproj.errors import FedprojError, suggest_choice

AUTO = "auto"


class Trait(enum.Flag):
    """How a setting is treated outside the code that reads its value."""

    NONE = 0
    AUTO = enum.auto()
    """It is "auto" in Flower's table, so that a strategy can have its own default."""
    PATH = enum.auto()
    """Its value may be a path, which is made absolute."""
    INCIDENTAL = enum.auto()
    """It may differ between runs that count as the same, as when a run is resumed."""
    PER_RUN = enum.auto()
    """A continued run does not inherit it."""
    FIXED = enum.auto()
    """A continued run cannot change it, because it shapes the stored tensors or selects the test images."""
    NODE = enum.auto()
    """A real site's node config overrides it."""
    PREPROCESSING = enum.auto()
    """The server negotiates it with the sites."""
    WORKLOAD = enum.auto()
    """A report shows it in labels even where it differs between strategies."""


def setting(default: Any, text: str, *, traits: Trait = Trait.NONE, **limits: Any) -> Any:
    """Declare a setting with its help `text` and pydantic's `limits`, such as `ge` and `lt`."""
    return Field(default, description=text, json_schema_extra={"traits": traits.value}, **limits)


def auto_setting(default: Any, text: str, *, traits: Trait = Trait.NONE, **limits: Any) -> Any:
    """Declare a setting with the trait AUTO."""
    return setting(default, text, traits=traits | Trait.AUTO, **limits)


class SettingGroup(BaseModel):
    """Typed settings. A *table* holds their values under the hyphenated keys that users type."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=lambda name: name.replace("_", "-"),
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> Self:
        """Validate `table`, and name the first invalid value."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            raise FedprojError(cls._describe_error(error.errors()[0])) from None

    def to_table(self) -> dict[str, Any]:
        """Return the values by key."""
        return self.model_dump(by_alias=True)

    @classmethod
    def list_keys(cls, traits: Trait = Trait.NONE) -> list[str]:
        """List the keys of the settings that have all of `traits`."""
        fields: Any = cls.model_fields.values()
        return [
            each.alias for each in fields if traits in Trait((each.json_schema_extra or {}).get("traits", 0))
        ]

    @classmethod
    def get_flower_defaults(cls) -> dict[str, Any]:
        """Return the defaults as `[tool.flwr.app.config]` must declare them."""
        defaults = {str(field.alias): field.default for field in cls.model_fields.values()}
        return defaults | dict.fromkeys(cls.list_keys(Trait.AUTO), AUTO)

    @classmethod
    def _describe_error(cls, error: Mapping[str, Any]) -> str:
        problem = error["msg"].replace("Input ", "it ").replace("String ", "it ")
        if not error["loc"]:
            return str(problem)
        key, value = error["loc"][0], error["input"]
        if error["type"] == "literal_error":
            field = next(each for each in cls.model_fields.values() if each.alias == key)
            problem += f"; {suggest_choice(str(value), get_args(field.annotation))}"
        return f"{key}={value} is not valid: {problem}"


class MethodSettings(SettingGroup):
    """A group that only some strategies or adapters use."""
