"""The files of a collection: what a wheel, `uqnb init` and the supplement contain.

Only the listed patterns are included, so a user's other files stay private. hatch_build.py imports this module with
no dependency installed.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ..errors import InputError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
BUNDLE_NAME = "_collection"  # the directory, in an installed package, of every file outside the package
PACKAGE_PATTERNS = ("**/*.py", "*/templates/*", "data/*.parquet")
# The files that `make` needs. The others are about uqnb's own notebooks.
INFRASTRUCTURE_FILES = """
    Makefile .gitignore .gitattributes .python-version .ci/run LICENSE
    pyproject.toml hatch_build.py constraints.txt environment.yml
""".split()
CONTENT_PATTERNS = """
    *.bib README.md CHANGELOG.md CITATION.cff
    notebooks/*.ipynb notebooks/*.py docs/*.md docs/*.png examples/**/* data/*
    tests/*.py tests/notebooks/*.ipynb tests/released/* tests/lm_eval_logs/*/*
    benchmarks/*.py benchmarks/requirements.txt
    results/tables/*
    results/records/*/*/manifest.json results/records/*/*/*.parquet results/records/*/*/grades/*.parquet
""".split()


def is_infrastructure(relative_path: Path) -> bool:
    return relative_path.parts[0] == "uqnb" or relative_path.as_posix() in INFRASTRUCTURE_FILES


def list_package_files(package_directory: Path) -> list[Path]:
    """Return the modules, templates and data of the package in `package_directory`."""
    paths = [path.relative_to(package_directory) for glob in PACKAGE_PATTERNS for path in package_directory.glob(glob)]
    return [
        package_directory / path
        for path in paths
        if not any(part == BUNDLE_NAME or part[0] == "." for part in path.parts)
    ]


def list_collection_files(root: Path) -> dict[Path, Path]:
    """Return the current location of each file of the collection at `root`, by its relative path in a copy."""
    sources = {Path(name): root / name for name in INFRASTRUCTURE_FILES}
    paths = sorted(path for pattern in CONTENT_PATTERNS for path in root.glob(pattern))
    sources |= {path.relative_to(root): path for path in paths if not path.name.startswith(".")}  # not .env
    package_directory = root / "uqnb" if (root / "uqnb/__init__.py").exists() else PACKAGE_DIRECTORY
    sources |= {"uqnb" / path.relative_to(package_directory): path for path in list_package_files(package_directory)}
    return {relative_path: source for relative_path, source in sources.items() if source.is_file()}


def run_git(root: Path, *arguments: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    if not shutil.which("git"):
        return subprocess.CompletedProcess(arguments, 127, "")
    command = ["git", "-C", str(root), *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, errors="surrogateescape")


def find_ignored_paths(root: Path, paths: Iterable[Path]) -> set[Path]:
    """Return the `paths` that git ignores. Outside a repository, the collection's own .gitignore decides."""
    with tempfile.TemporaryDirectory() as git_directory:
        options = []
        if run_git(root, "check-ignore", ".").returncode != 1:  # There is no repository, or it ignores all of `root`.
            run_git(root, "init", "--bare", git_directory)
            options = ["--git-dir", git_directory, "--work-tree", "."]
        process = run_git(root, *options, "check-ignore", "--stdin", "-z", stdin="\0".join(map(str, paths)))
    return {Path(path) for path in process.stdout.split("\0") if path}


def init_collection(directory: Path, blank: bool = False) -> None:
    """Copy the bundled collection, or with `blank` only its infrastructure and a template notebook.

    Write nothing if any of its files already exists in `directory`.
    """
    bundle_directory = PACKAGE_DIRECTORY / BUNDLE_NAME
    sources = list_collection_files(bundle_directory if bundle_directory.is_dir() else PACKAGE_DIRECTORY.parent)
    if blank:
        template_directory = Path(__file__).with_name("templates")
        sources = {path: source for path, source in sources.items() if is_infrastructure(path)}
        sources[Path("README.md")] = template_directory / "blank.md"
        sources[Path("notebooks/01_first.ipynb")] = template_directory / "blank.ipynb"
    for path in sources:
        if (directory / path).exists(follow_symlinks=False):
            raise InputError(f"{directory / path} exists, and init never overwrites a file. Choose a new directory.")
    for path, source in sources.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, directory / path)
    (directory / ".ci/run").chmod(0o755)
    (directory / "results/records").mkdir(parents=True, exist_ok=True)
