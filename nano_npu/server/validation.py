"""How a body's fields are checked: types strictly, and unknown names by what ignoring them would cost."""

import difflib
import logging
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from nano_npu.server.errors import ApiError

logger = logging.getLogger(__name__)

T = TypeVar("T")
# A list that is checked only as far as its first wrong item. pydantic takes 900 bytes to describe each.
Items = Annotated[list[T], Field(fail_fast=True)]

_MAX_UNKNOWN_FIELDS = 64  # in one object
_MAX_NAME_LEN = 80  # characters of a client's name that are compared and shown
_MISSPELLING_SIMILARITY = 0.8  # by difflib's ratio
_MAX_LOGGED_NAMES = 256  # so that no client can fill the log
_logged_names: set[str] = set()


class Unsupported(NamedTuple):
    """A field that some server honours and this one cannot. Ignoring it would change the result."""

    remedy: str = "remove it"
    neutral: Any = None  # the value with which it asks for nothing


class RefusedField(ValueError):
    """Raised while an object is validated. `explain` adds where that object lies in the body."""

    def __init__(self, name: str, remedy: str) -> None:
        super().__init__(name)
        self.name = name
        self.remedy = remedy


class Strict(BaseModel):
    """Converts no value. An unknown field is ignored, unless it is `unsupported` or one of ours misspelt."""

    model_config = ConfigDict(strict=True, extra="ignore")

    unsupported: ClassVar[dict[str, Unsupported]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # Clients send null for what they leave unset. For max_tokens it means no limit.
        fields = {name: value for name, value in given.items() if value is not None or name == "max_tokens"}
        known = cls._known_names()
        unknown = [name for name in fields if name not in known and fields[name] is not None]
        if len(unknown) > _MAX_UNKNOWN_FIELDS:
            raise ValueError(
                f"it has {len(unknown)} unknown fields, above the limit of {_MAX_UNKNOWN_FIELDS}"
            )
        for name in unknown:
            cls._ignore_or_refuse(name[:_MAX_NAME_LEN], fields[name], known)
        return fields

    @classmethod
    def _known_names(cls) -> set[str]:
        names: set[str] = set()
        for name, field in cls.model_fields.items():
            if isinstance(field.validation_alias, AliasChoices):
                names.update(map(str, field.validation_alias.choices))
            else:
                names.add(field.alias or name)
        return names

    @classmethod
    def _ignore_or_refuse(cls, name: str, value: Any, known: set[str]) -> None:
        if unsupported := cls.unsupported.get(name):
            if value != unsupported.neutral:
                raise RefusedField(name, unsupported.remedy)
        elif close := difflib.get_close_matches(name.lower(), known, n=1, cutoff=_MISSPELLING_SIMILARITY):
            raise RefusedField(name, f"did you mean {close[0]}?")
        elif name not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
            _logged_names.add(name)
            logger.warning("ignoring the unknown field %r, in this request and in later ones", name)


def explain(failure: ValidationError) -> ApiError:
    """One sentence on the first field that is wrong."""
    error = _most_telling(failure.errors(include_url=False))
    parts = [str(part)[:_MAX_NAME_LEN] for part in error["loc"] if not _is_type_name(str(part))]
    cause = error.get("ctx", {}).get("error")  # what one of our own validators raised
    if isinstance(cause, RefusedField):
        parts.append(cause.name)
    path = ".".join(parts) or "the body"

    if isinstance(cause, RefusedField):
        message = f"the parameter {path} is not supported; {cause.remedy}"
    elif isinstance(cause, ValueError):
        message = f"{path}: {cause}"
    elif error["type"] == "missing":
        message = f"{path} is required"
    elif error["type"] == "model_type":  # pydantic would name our class
        message = f"{path} must be a JSON object, not {error['input']!r:.80}"
    elif error["type"] == "too_long":
        message = f"{path} has more items than the limit of {error['ctx']['max_length']}"
    else:
        message = f"{path}: {error['msg']}, not {error['input']!r:.80}"
    return ApiError(400, message, param=parts[0] if parts else None)


def _most_telling(errors: list[ErrorDetails]) -> ErrorDetails:
    """Each branch of a union fails in its own way. The client meant the one that got furthest."""
    branches = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
    of_another_type = {error["loc"][:2] for error in branches if error["loc"][2:] == ("type",)}
    meant = [error for error in branches if error["loc"][:2] not in of_another_type]
    return max(meant or branches, key=lambda error: (len(error["loc"]), error["type"] == "too_long"))


def _is_type_name(part: str) -> bool:
    """Where a field is a union, pydantic puts the name of the branch into an error's path."""
    return part == "str" or part[:1].isupper() or "[" in part
