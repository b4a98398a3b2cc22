"""Lets several commands share a group of options, which Typer has no way to say."""

import dataclasses
import functools
import inspect
from collections.abc import Callable


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Makes an option of each field of a command's dataclass parameters.

    Typer reads options from a function's signature. So the wrapper's signature lists the fields one by one,
    and the wrapper gathers their values into the dataclasses that the command takes.
    """
    parameters: list[inspect.Parameter] = []
    groups: dict[str, type] = {}
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        group = parameter.annotation
        if not (isinstance(group, type) and dataclasses.is_dataclass(group)):
            parameters.append(parameter)
            continue
        groups[parameter.name] = group
        parameters += [
            parameter.replace(name=field.name, default=field.default, annotation=field.type)
            for field in dataclasses.fields(group)
        ]

    @functools.wraps(command)
    def wrapper(**given: object) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        command(**given)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
