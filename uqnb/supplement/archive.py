"""Pack the pages, the results, and everything that is needed to regenerate them into one zip file."""

import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import nbformat
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .. import workspace
from ..errors import InputError
from ..execution import papermill_runner, scaffold
from ..execution.build import OUTPUT_KINDS, ExecutedNotebook, build_notebooks
from ..records import Record
from . import redaction, site

# Only these files and the notebooks are redacted. Questions, rows and results are never rewritten.
PROSE_PATTERNS = ("README.md", "CHANGELOG.md", "LICENSE", "pyproject.toml", "docs/*.md")
CODE_PATTERNS = ("*.py", "Makefile", "environment.yml")
CLAIMS_NOTEBOOK = "notebooks/00_claims.ipynb"
MAX_VENUE_BYTES = 50 * 10**6
MAX_LISTED_LEAKS = 20


def build_supplement(anonymous: bool = False, allowed_names: Collection[str] = (), execute: bool = True) -> Path:
    """Write the supplement into dist/, and return its path.

    `allowed_names` may stay, since they mean something else. With `execute=False`, use the copies in build/.
    """
    root, executed_notebooks = workspace.get_root_directory(), build_notebooks(_list_packed_notebooks(), execute)
    redactor = redaction.Redactor(root, anonymous, allowed_names)
    sources = _collect_sources(executed_notebooks)
    files = {path.as_posix(): _read_redacted(path, source, redactor) for path, source in sources.items()}
    if anonymous:
        files.pop("CITATION.cff", None)
    files.update(_export_records(executed_notebooks))
    notebooks = {executed: _redact_notebook(executed, redactor) for executed in executed_notebooks}
    files |= {f"notebooks/{key.source.name}": nbformat.writes(notebook).encode() for key, notebook in notebooks.items()}
    files |= {path: text.encode() for path, text in site.render_site(notebooks, files).items()}

    if leaks := list(redactor.find_leaks(files)):
        if len(leaks) > MAX_LISTED_LEAKS:
            leaks[MAX_LISTED_LEAKS:] = [f"and {len(leaks) - MAX_LISTED_LEAKS} more"]
        raise InputError(
            "\n  ".join(["No supplement was written, because it would reveal:", *leaks])
            + "\nCredentials, code, data and lone surnames are never redacted. Edit them or, where the text means "
            "something else, pass --allow TEXT."
        )
    archive_path = root / "dist" / ("supplement-anonymous.zip" if anonymous else "supplement.zip")
    archive_path.parent.mkdir(exist_ok=True)
    with workspace.write_atomically(archive_path) as temporary_path, ZipFile(temporary_path, "w") as archive:
        for path, content in sorted(files.items()):
            entry = ZipInfo(f"supplement/{path}")  # with a fixed date, so that the archive is reproducible
            entry.external_attr = (0o100755 if path == ".ci/run" else 0o100644) << 16
            archive.writestr(entry, content, ZIP_DEFLATED)
    if (size := archive_path.stat().st_size) > MAX_VENUE_BYTES:
        print(f"The supplement has {size / 1e6:.0f} MB. Many venues accept at most {MAX_VENUE_BYTES / 1e6:.0f} MB.")
    return archive_path


def _list_packed_notebooks() -> list[Path]:
    root = workspace.get_root_directory()
    paths = [path.relative_to(root) for path in papermill_runner.list_notebooks()]
    if not (packed_paths := sorted(set(paths) - scaffold.find_ignored_paths(root, paths))):
        raise InputError("git ignores every notebook, so there is nothing to pack. Edit .gitignore.")
    for path in packed_paths:
        if papermill_runner.get_tagged_cells(papermill_runner.read_notebook(root / path), "injected-parameters"):
            raise InputError(
                f"{path} has a cell tagged 'injected-parameters', from a papermill run. "
                "Move its values into the cell tagged 'parameters', and delete it."
            )
    return [root / path for path in packed_paths]


def _collect_sources(notebooks: Sequence[ExecutedNotebook]) -> dict[Path, Path]:
    """Locate the collection's own files and the notebooks' inputs and results, by their paths in the archive."""
    root, results = workspace.get_root_directory(), workspace.get_results_directory()
    collection_files = scaffold.list_collection_files(root)
    own_files = {path: source for path, source in collection_files.items() if _is_always_packed(path, source)}
    inputs = sorted({path for notebook in notebooks for path in notebook.get_paths("file") if path.is_file()})
    candidates = own_files | {path.relative_to(root): path for path in inputs if path.is_relative_to(root)}
    if any(path.parts[0] == "data" for path in candidates):
        candidates |= {path.relative_to(root): path for path in root.glob("data/README.md")}
    ignored_paths = scaffold.find_ignored_paths(root, candidates)
    sources = {path: source for path, source in candidates.items() if path not in ignored_paths}
    for path in candidates:
        if path in ignored_paths:
            print(f"Leaving out {path}, because git ignores it.")
        elif path not in own_files and path.parts[0] != "data":
            print(f"Packing {path}, because a notebook reads it.")
    for notebook in notebooks:
        _report_unpacked_inputs(notebook, {source.resolve() for source in sources.values()})
        sources |= {"results" / path.relative_to(results): path for path in notebook.get_output_files()}
    return sources


def _export_records(notebooks: Sequence[ExecutedNotebook]) -> Iterator[tuple[str, bytes]]:
    """Yield the archive path and content of each record's files, with only the rows that `notebooks` read.

    Question files with one model and one set of settings share a record, so its other rows may be private.
    """
    row_ids: dict[Path, set[str]] = {}
    for entry in (entry for notebook in notebooks for entry in notebook.get_output_entries("record")):
        row_ids.setdefault(Path(entry["name"]), set()).update(entry["row_ids"].split())
    for directory in {directory for notebook in notebooks for directory in notebook.get_record_directories()}:
        prefix = f"results/records/{directory.parent.name}/{directory.name}"
        manifest = json.loads((directory / "manifest.json").read_bytes())
        for run in manifest["runs"]:
            run.pop("migrated_from", None)  # A legacy key can hold the choices of another file.
        yield f"{prefix}/manifest.json", f"{json.dumps(manifest, indent=1, ensure_ascii=False)}\n".encode()
        tables = {f"grades/{path.name}": pq.read_table(path) for path in directory.glob("grades/*.parquet")}
        tables["rows.parquet"] = Record(directory.parents[1], manifest["key"]).read_table()
        for name, table in tables.items():
            used_rows = table.filter(pc.field("id").isin(list(row_ids[directory])))
            pq.write_table(used_rows, buffer := io.BytesIO(), compression="zstd", write_page_checksum=True)
            yield f"{prefix}/{name}", buffer.getvalue()


def _is_always_packed(path: Path, source: Path) -> bool:
    """Return False for results and data, which are packed by use, and for uqnb's docs if its notebooks are gone."""
    if path.parts[0] in ("results", "data") and path.suffix != ".py":
        return False
    if (workspace.get_root_directory() / CLAIMS_NOTEBOOK).exists() or scaffold.is_infrastructure(path):
        return True
    if path.name in ("README.md", "CITATION.cff"):
        return not re.search(r'(?m)^(# uqnb$|title: "uqnb:)', source.read_text())
    return path.parts[0] in ("notebooks", "examples") or path.suffix == ".bib"


def _report_unpacked_inputs(notebook: ExecutedNotebook, packed_sources: set[Path]) -> None:
    name = notebook.source.name
    for path in notebook.get_paths("model"):
        print(f"{name} reads the model in {path}, which is not packed. Readers need it for `make all`.")
    user_records = [directory for directory in notebook.get_record_directories() if directory.name.startswith("own-")]
    results = [*notebook.get_paths(*OUTPUT_KINDS), *user_records]
    for path in sorted(set(notebook.get_paths("file")) - packed_sources):
        print(
            f"{name} reads {path}. That file is not packed, so readers need it for `make all`. "
            "These are packed, and can quote its questions, its answers or the model's:",
            "that notebook's outputs, and the pages that show them",
            *(f"results/{result.relative_to(workspace.get_results_directory()).as_posix()}" for result in results),
            sep="\n  ",
        )


def _read_redacted(path: Path, source: Path, redactor: redaction.Redactor) -> bytes:
    """Return the content of `source`, redacted as its `path` in the archive requires."""
    content = source.read_bytes()
    if path.parts[0] in ("examples", "data", "results") or not any(map(path.match, PROSE_PATTERNS + CODE_PATTERNS)):
        return content
    text = content.decode(errors="surrogateescape")
    redacted = redactor.redact_paths(text)
    if any(map(path.match, PROSE_PATTERNS)):
        redacted = redactor.redact_prose(redacted)
    if redacted != text:
        print(f"Redacted names, paths or addresses in {path}.")
    return redacted.encode(errors="surrogateescape")


def _redact_notebook(executed: ExecutedNotebook, redactor: redaction.Redactor) -> nbformat.NotebookNode:
    """Return the notebook with the build's outputs, since its saved outputs may be from a private run."""
    notebook = executed.merge_outputs()
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)  # timestamps, from papermill or JupyterLab
    text = nbformat.writes(notebook)
    notebook = nbformat.reads(redactor.redact_paths(text), as_version=4)
    for cell in notebook.cells:
        if cell.cell_type != "code":
            cell.source = redactor.redact_prose(cell.source)
    if nbformat.writes(notebook) != text:
        print(f"Redacted names, paths or addresses in notebooks/{executed.source.name}.")
    return notebook
