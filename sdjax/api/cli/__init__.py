"""The `sdjax` command: how each outcome becomes a message and an exit code."""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence

from sdjax.api.cli.arguments import parse
from sdjax.api.cli.terminal import Exit, say
from sdjax.ir.errors import ModelFileError, SaveError, SdjaxError, UnsupportedError

_CODES = {ModelFileError: Exit.FILE, SaveError: Exit.FILE, UnsupportedError: Exit.UNSUPPORTED}
# The library's advice names keywords, where the command has options.
_OPTIONS = {
    r"\blimits=sdjax\.Limits\((max_\w+)=\.\.\.\)": r"--limit \1=N",
    r"\boutputs=(\[\.\.\.])?(?=\.)": "--output",
    r"(?<=with )opset=(?=\d)": "--opset ",
    r"\b(opset|signature)=(?=[. ])": r"--\1",
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"sdjax: warning: {message}", sys.stderr)
            return int(options.command(options))
    except SdjaxError as error:
        say(f"sdjax: {_with_options(str(error))}", sys.stderr)
        return int(next((code for kind, code in _CODES.items() if isinstance(error, kind)), Exit.MISTAKE))
    except KeyboardInterrupt:
        return int(Exit.INTERRUPTED)
    except BrokenPipeError:  # as from `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return int(Exit.BROKEN_PIPE)
    except Exception as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            say(f"sdjax: there is not enough memory for these sizes. {error}", sys.stderr)
            return int(Exit.MISTAKE)
        say(f"{traceback.format_exc()}sdjax: this is a fault in sdjax. Please report it.", sys.stderr)
        return int(Exit.FAULT)


def _with_options(message: str) -> str:
    for keyword, option in _OPTIONS.items():
        message = re.sub(keyword, option, message)
    return message
