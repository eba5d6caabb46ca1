"""Usage: python -m benchmarks.flex_oracle <the python of an environment that holds tensorflow==2.19.1>"""

import sys
from pathlib import Path

from tflite_testing._core.errors import Crash, ModelError, RequestError
from tflite_testing._workers.worker import Worker

REQUIRED_OPS = 50


def main(oracle_python: str) -> int:
    from benchmarks.flex_oracle.cases import CASES
    from benchmarks.flex_oracle.compare import compare

    agreeing: set[str] = set()
    failures = identical = 0
    with Worker(python=Path(oracle_python)) as oracle:
        for name, case in CASES.items():
            try:
                comparison = compare(case, oracle)
                problems = comparison.differences if comparison.flex_ops else ["no Flex op ran"]
            except (ModelError, Crash) as error:
                problems = [str(error)]
            if problems:
                failures += 1
                print(f"FAILED {name}: {'; '.join(problems)}")
                continue
            agreeing.update(comparison.flex_ops)
            identical += comparison.identical
            print(f"{'same  ' if comparison.identical else 'close '} {name}: {' '.join(comparison.flex_ops)}")
    print(
        f"{len(agreeing)} distinct Flex ops agree in {len(CASES) - failures} of {len(CASES)} models; "
        f"{identical} models give identical values."
    )
    return int(failures > 0 or len(agreeing) < REQUIRED_OPS)


if __name__ == "__main__":
    try:
        if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
            raise RequestError(__doc__)
        sys.exit(main(sys.argv[1]))
    except RequestError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
