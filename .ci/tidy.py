"""Run clang-tidy on each C and C++ source of the project that a build compiles.

Usage: tidy.py BUILD_DIR JOBS
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

Command = dict[str, str]


def project_commands(build: Path) -> dict[Path, Command]:
    """One command for each file: clang-tidy would check it again for each further one."""
    commands: dict[Path, Command] = {}
    for command in json.loads((build / "compile_commands.json").read_text()):
        source = Path(command["directory"], command["file"]).resolve()
        if ROOT in source.parents and build not in source.parents:
            commands.setdefault(source, command)
    return commands


def passes(database: str, source: Path) -> bool:
    # The commands are GCC's, and may have flags that Clang lacks.
    leniency = ["-Wno-unknown-warning-option", "-Wno-ignored-optimization-argument"]
    run = subprocess.run(
        ["clang-tidy", "--quiet", "-p", database, *(f"--extra-arg={f}" for f in leniency), source],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if run.returncode != 0:
        print(run.stdout, flush=True)
    return run.returncode == 0


def main() -> int:
    commands = project_commands(Path(sys.argv[1]).resolve())
    # C++ takes longest, so it goes first and the jobs end together.
    sources = sorted(commands, key=lambda source: source.suffix == ".c")
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(int(sys.argv[2])) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        results = list(pool.map(lambda source: passes(database, source), sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
