import os
import subprocess
import sys


def run_python(*arguments, cwd=None, **variables):
    env = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, env=env)


def run_command(*arguments, **options):
    return run_python("-m", "uqnb", *arguments, **options)
