"""The base class of every section of a recipe."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidatorFunctionWrapHandler, field_validator

from nemo_rl.plugins import ObjectName


class Section(BaseModel):
    """A mapping in a recipe. Unknown keys are refused, and each field's docstring goes into the reference."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _keep_objects(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """pydantic makes plain text of an `ObjectName`, which would lose its object."""
        valid, items = validate(value), value if isinstance(value, list) else [value]
        return value if any(isinstance(item, ObjectName) for item in items) else valid
