"""A set of options on its way from another engine's spelling to ours."""

from pathlib import Path
from typing import Any, NoReturn

from nano_npu.config import check_number
from nano_npu.other_engines.table import ROWS


class Translation:
    """Rules take options out of `theirs`, and set `ours`. What no rule takes has no effect."""

    def __init__(self, options: dict[str, Any], as_flags: bool, serving: bool) -> None:
        self.ours = {name: value for name, value in options.items() if name not in ROWS}
        self.theirs = {name: value for name, value in options.items() if name in ROWS and value is not None}
        self.as_flags = as_flags  # whether the user wrote flags, and not keywords
        self.serving = serving  # whether the server's options are among them

    def take(self, name: str) -> Any:
        return self.theirs.pop(name, None)

    def take_count(self, *names: str) -> int | None:
        """The value of an option that goes by any of these names."""
        for name in names:
            if name in self.theirs:
                check_number(self.spell(name), self.theirs[name], 1, whole=True)
                return self.take(name)
        return None

    def take_object(self, name: str) -> dict[str, Any]:
        value = self.theirs.pop(name, {})
        if not isinstance(value, dict):
            raise ValueError(f"{self.spell(name)} must be a JSON object, not {value!r:.80}")
        return dict(value)

    def ignore_keys(self, name: str, keys: dict[str, Any]) -> None:
        """Hand back those keys of a JSON option that have no effect."""
        self.theirs |= {f"{name}.{key}": value for key, value in keys.items()}

    def set(self, name: str, value: Any, source: str) -> None:
        """Give our option `name` the value that their option `source` means."""
        if self.ours.get(name) not in (None, value):
            raise ValueError(
                f"{self.spell(source)} means {name}={value!r}, "
                f"but that is also given as {self.ours[name]!r}; give only one"
            )
        self.ours[name] = value

    def is_the_model(self, name: Any) -> bool:
        return Path(str(name)) == Path(str(self.ours.get("model")))

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise ValueError(f"{self.spell(name)} is refused: {reason}")

    def spell(self, name: str) -> str:
        if not self.as_flags:
            return name
        option, dot, key = name.partition(".")
        return "--" + option.replace("_", "-") + dot + key
