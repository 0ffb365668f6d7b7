"""`detector completion`."""

import importlib
import re
from collections.abc import Sequence

from detector.config.fields import fields_of, flag
from detector.config.settings import TrainConfig
from detector.config.tasks import BuiltInSettings
from detector.utils.errors import UserError
from jobs.cli import COMMANDS

_SCRIPT = """_detector() {{
    local words=""
    if [ "$COMP_CWORD" -eq 1 ]; then
        words="{commands}"
    elif [[ ${{COMP_WORDS[COMP_CWORD]}} == -* ]]; then
        case ${{COMP_WORDS[1]}} in
{cases}
        esac
    fi
    COMPREPLY=($(compgen -W "$words" -- "${{COMP_WORDS[COMP_CWORD]}}"))
}}
complete -o default -F _detector detector"""


def main(arguments: Sequence[str]) -> int:
    if list(arguments) in (["-h"], ["--help"]):
        print('usage: detector completion bash|zsh\n\nFor your start-up file: eval "$(detector completion bash)"')
        return 0
    if list(arguments) not in (["bash"], ["zsh"]):
        raise UserError("Name the shell: `detector completion bash` or `detector completion zsh`.")
    cases = [
        f'            {command}) words="{" ".join(_flags(command))}" ;;'
        for command in COMMANDS
        if command != "completion"
    ]
    if arguments[0] == "zsh":
        print("autoload -U +X bashcompinit && bashcompinit")
    print(_SCRIPT.format(commands=" ".join(COMMANDS), cases="\n".join(cases)))
    return 0


def _flags(command: str) -> list[str]:
    kind = getattr(importlib.import_module(f"jobs.commands.{command}"), f"{command.capitalize()}Flags")
    settings = fields_of(kind) | (fields_of(BuiltInSettings) if issubclass(kind, TrainConfig) else {})
    fields = [field for field in settings.values() if not re.search("Positional|Suppress", str(field.type))]
    return [flag(f"no_{field.name}" if field.default is True else field.name) for field in fields] + ["--help"]
