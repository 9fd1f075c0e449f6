"""The process in which checks run. It takes their names, and prints a line of JSON for each."""

import json
import os
import sys

from .checks import Result, all_checks


def main(names: list[str]) -> None:
    checks = all_checks()
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # what a library prints must not pass for a result
        for name in names:
            try:
                result = checks[name].run()
            except Exception as error:
                message = " ".join(str(error).split())[:400]
                result = Result("FAIL", f"{type(error).__name__}: {message}", checks[name].remedy)
            print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
