"""Finding a method by name: built in, from an entry point, or by its import path."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from everlearn.config import validate_settings
from everlearn.errors import SettingsError
from everlearn.methods.afa import AFA, AFAAdv, AFAMmd
from everlearn.methods.afa_plus import AFAPlus
from everlearn.methods.base import Method
from everlearn.methods.baselines import LDA, Features, Finetune, FinetuneFC
from everlearn.methods.ebll import EBLL
from everlearn.methods.ewc import EWC
from everlearn.methods.joint import Joint
from everlearn.methods.lwf import LwF
from everlearn.methods.mas import MAS
from everlearn.methods.si import SI

ENTRY_POINT_GROUP = "everlearn.methods"
BUILT_IN_METHODS: dict[str, type[Method]] = {
    cls.name: cls
    for cls in (
        AFAPlus,
        AFA,
        AFAAdv,
        AFAMmd,
        LwF,
        EBLL,
        EWC,
        SI,
        MAS,
        LDA,
        Features,
        Finetune,
        FinetuneFC,
        Joint,
    )
}


def list_method_names() -> list[str]:
    """Return the built-in methods' names, then those of installed entry points."""
    return list(
        dict.fromkeys([*BUILT_IN_METHODS, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)])
    )


def make_method(method: str | Method, **overrides: Any) -> Method:
    """Return a fresh method from an instance or from text such as "ewc:strength=50".

    `overrides` replace its options. Raises SettingsError if the method or an option is invalid.
    """
    if isinstance(method, Method):
        cls, options = type(method), dataclasses.asdict(method)
    else:
        name, *pairs = method.strip().split(":")
        cls = _find_method_class(name)
        options = {
            key.replace("-", "_"): value for key, _, value in (p.partition("=") for p in pairs)
        }
    if not hasattr(cls, "name"):
        raise SettingsError(f"The method {cls.__name__} needs a `name` attribute.")
    options |= overrides
    option_names = [option.name for option in dataclasses.fields(cls)]
    if unknown := sorted(options.keys() - option_names):
        choices = (
            f"Its options are: {', '.join(option_names)}." if option_names else "It has no options."
        )
        raise SettingsError(f"The method {cls.name} has no option {unknown[0]!r}. {choices}")
    return validate_settings(cls, options)


def describe_method(name: str, options: Mapping[str, Any]) -> str:
    """Format a method as `make_method` reads it, without a built-in one's default options."""
    defaults = dataclasses.asdict(BUILT_IN_METHODS[name]()) if name in BUILT_IN_METHODS else {}
    changed = [
        f"{option}={f'{value:g}' if isinstance(value, float) else value}"
        for option, value in options.items()
        if (option, value) not in defaults.items()
    ]
    return ":".join([name, *changed])


def _find_method_class(name: str) -> type[Method]:
    if name in BUILT_IN_METHODS:
        return BUILT_IN_METHODS[name]
    installed = entry_points(group=ENTRY_POINT_GROUP, name=name)
    if not installed and "." not in name:
        raise SettingsError(
            f"There is no method {name!r}. Choose from: {', '.join(list_method_names())}."
        )
    try:
        cls = installed[name].load() if installed else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(f"Can't import the method {name!r}: {error}.") from error
    if not (isinstance(cls, type) and issubclass(cls, Method)):
        raise SettingsError(f"{name!r} is not a subclass of everlearn.methods.Method.")
    return cls
