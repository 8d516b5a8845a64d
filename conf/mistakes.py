"""Errors of Hydra, OmegaConf and pydantic, reworded to name the setting, the cause and the fix."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ValidationError

from ropeway.conf.credentials import without_credentials
from ropeway.errors import UserError

PLUGINS = {
    "hydra/sweeper": "Use sweep=grid, sweep=random or sweep=tpe.",
    "hydra/launcher": "Use launcher=local, launcher=ray or launcher=slurm.",
}


def unknown_setting(key: str, known: Iterable[str], choices: dict[str, str]) -> UserError:
    """Returns the error for a key that is not a setting, with a guess at what was meant."""
    names = [name for name in known if name != key and "_target_" not in name]
    section, _, leaf = key.rpartition(".")
    owner = f" of {section}={choices[section]}" if section in choices else ""
    siblings = {name.rpartition(".")[2]: name for name in names if name.startswith(f"{section}.")}
    guesses = (
        [name for name in names if name.rpartition(".")[2] == leaf]
        + [siblings[near] for near in difflib.get_close_matches(leaf.lower(), siblings)]
        + [name for short, name in siblings.items() if short == _initials(leaf)]
        + difflib.get_close_matches(key.lower(), set(names) - {*siblings.values()}, cutoff=0.8)
    )
    fix = "`--cfg job` prints the settings."
    if not section or section == "vars":
        fix += f" A value of your own goes under vars: +vars.{leaf}=..."
    if owner == " of task=auto":
        fix = "Name the task that has it, as in task=regression."
    if guesses:
        fix = f"Did you mean {guesses[0]}?"
    return UserError(f"{key} is not a setting{owner}. {fix}")


def unknown_option(key: str, option: str, known: Sequence[str]) -> UserError:
    """Returns the error for an option that a group lacks, with the options that it has."""
    if key in PLUGINS:
        return UserError(f"Ropeway does not use {key}={option}. {PLUGINS[key]}")
    if Path(file := f"conf/{key}/{option}.yml").is_file():
        return UserError(
            f"{key}={option} is not an option, as Hydra reads only .yaml. Rename {file}."
        )
    if Path(file := f"configs/{key}/{option}.yaml").is_file():
        return UserError(f"{key}={option} is not an option. For {file}, rename configs to conf.")
    guess = "".join(
        f"Did you mean {x}? " for x in difflib.get_close_matches(option.lower(), known, 1)
    )
    return UserError(f"{key}={option} is not an option. {guess}Choose from: {', '.join(known)}.")


def missing_package_line(file: str) -> UserError:
    """Returns the error for an experiment whose keys Hydra puts below `experiment`."""
    return UserError(
        f"The keys of {file} do not reach the settings. "
        "Give that file the first line `# @package _global_`."
    )


def _initials(name: str) -> str:
    return "".join(word[:1] for word in name.split("_"))


def invalid_value(error: ValidationError, prefix: str = "") -> UserError:
    """Returns pydantic's first complaint as an error that names the setting and its value."""
    problem = error.errors()[0]
    names = [name for name in problem["loc"] if isinstance(name, str) and "[" not in name]
    key = ".".join([prefix, *names] if prefix else names)
    context = problem.get("ctx", {})
    match problem["type"]:
        case "missing" if isinstance(problem["input"], dict):
            return UserError(f"{key} is missing. Set it.")
        case "missing":
            cause = "has too few items"
        case "value_error":
            cause = str(context["error"])
        case "string_pattern_mismatch":
            cause = "may hold only letters, digits and ._- (200 at most)"
        case "tuple_type" | "list_type":
            cause = "should be a list, such as [1,2]"
        case "model_type" | "dict_type":
            cause = f"should be a section of settings. Set {key}.NAME=VALUE"
        case "too_long":
            cause = f"has too many items: the limit is {context['max_length']}"
        case _:
            cause = problem["msg"].split(" ", 1)[1].split(", unable")[0]
    return UserError(without_credentials(f"{key}={_as_typed(problem['input'])} {cause}."))


def _as_typed(value: object) -> str:
    return "null" if value is None else str(value)[:200]


@contextmanager
def hydra_mistakes() -> Iterator[None]:
    """Turns the errors that Hydra, OmegaConf and YAML raise in the block into `UserError`."""
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if not error.options:
            raise UserError(str(error).splitlines()[0]) from error
        raise unknown_option(group, option, error.options) from error
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no default. Set {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    except yaml.YAMLError as error:
        raise UserError(f"Invalid YAML: {' '.join(str(error).split())}") from error
    except HydraException as error:
        if "@experiment." in str(error):
            file = re.search(r"In '(experiment/.*?)'", str(error))
            raise missing_package_line(f"{file[1]}.yaml" if file else "the experiment") from error
        if "Could not override 'debug'" in str(error):
            raise UserError(
                "In a list of defaults, write `- /debug: NAME` without override."
            ) from error
        raise UserError(" ".join(str(error).split("\n\n")[0].split())) from error
