"""What the supplement contains, and what it must never reveal."""

import io
import re
import subprocess
from pathlib import Path
from urllib.parse import unquote, urldefrag
from zipfile import ZipFile

import pandas as pd
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import uqnb
from uqnb.errors import InputError
from uqnb.execution import build, jobs, papermill_runner, scaffold
from uqnb.supplement.archive import build_supplement

TABLE = "import pandas as pd\nfrom uqnb import plots\nplots.table(pd.DataFrame({{'n': [n]}}), '{}', 'A table.')"
FIGURE = "import matplotlib.pyplot as plt\nplots.figure(plt.figure(), 'blank', 'Costs $5 or $6.', 'Nothing')"
# The supplement packs this file too, so each secret below is concatenated from parts.


def build_archive_files(**options):
    with ZipFile(build_supplement(**options)) as archive:
        return {name.removeprefix("supplement/"): archive.read(name) for name in archive.namelist()}


def init_repository(*commands):
    for arguments in (["init", "-q"], *commands):
        subprocess.run(["git", *arguments], check=True)


def test_build_supplement_packs_new_notebook_and_nothing_private(write_notebook, tiny, lm, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", user := "zq" + "xjk")
    person, remote = "Test " + "Author", "git@example.org:zq" + "lab/paper.git"
    init_repository(["config", "user.name", person], ["remote", "add", "origin", remote])
    (tmp_path / "notebooks/mine.csv").write_text("question\nA private question?")
    uqnb.evaluate(lm, [{"question": "A private question?", "answer": "no"}])
    (tmp_path / "quiz.csv").write_text("question,answer\nIs it?,yes")
    source = write_notebook(
        f"n, model = 1, {str(tiny())!r}",
        TABLE.format("one") + "\n" + FIGURE,
        "import os, uqnb\nplots.card(uqnb.evaluate(model, 'quiz.csv'), 'mine')\nprint(os.getcwd())",
        text=f"# New\nBy {person} ({user}), at {remote}: $x^2$, [again](01_a.ipynb#new).\n\n$$y_1$$",
    )
    jobs.measure_notebooks([source])

    for anonymous in (False, True):
        with ZipFile(build_supplement(anonymous, execute=not anonymous)) as archive:
            text = "".join(archive.read(name).decode(errors="replace") for name in archive.namelist())
            archive.extractall(tmp_path / f"unpacked-{anonymous}")
        assert not any(secret in text for secret in ("A private question", f"{tmp_path} "))
        assert [name in text for name in (person, user, remote)] == [not anonymous] * 3

    directory = tmp_path / "unpacked-True/supplement"
    page = (directory / "site/01_a.html").read_text()
    assert page.count("<math") == 2 and 'alt="Nothing"' in page and "Costs $5 or $6." in page and "<script" not in page
    assert (directory / "quiz.csv").exists() and "tables/one.tex" in (directory / "supplement.tex").read_text()
    for path in directory.glob("site/*.html"):
        for url in re.findall(r'(?:href|src)="(?!data:)([^"]*)"', path.read_text()):
            file_name, anchor = urldefrag(url)
            assert (target := path.parent / unquote(file_name or path.name)).is_file(), url
            assert not anchor or f'id="{anchor}"' in target.read_text(), url


def test_build_supplement_strips_papermill_metadata_and_is_reproducible(write_notebook):
    source = write_notebook("n = 1", "n + 1")
    executed = papermill_runner.execute_notebook(source, "build")
    assert "start_time" in executed.cells[-1].metadata.papermill
    papermill_runner.write_notebook(executed, source)
    files = build_archive_files()
    assert not re.search(rb"papermill|iopub|\d{4}-\d\d-\d\dT", files["notebooks/01_a.ipynb"] + files["site/01_a.html"])
    assert build_archive_files() == files


def test_build_supplement_rejects_injected_parameters(write_notebook):
    notebook = papermill_runner.read_notebook(source := write_notebook("n = 1", "n = 2"))
    notebook.cells[-1].metadata.tags = ["injected-parameters"]
    papermill_runner.write_notebook(notebook, source)
    with pytest.raises(InputError, match="01_a.ipynb has a cell tagged 'injected-parameters'"):
        build_supplement()


@pytest.mark.parametrize("is_repository", [True, False])
def test_build_supplement_omits_hidden_and_ignored_files(write_notebook, tmp_path, is_repository):
    if is_repository:
        init_repository()
    (tmp_path / "examples").mkdir()
    for name in (".env", "embargoed.csv", "open.csv"):
        (tmp_path / "examples" / name).write_text("question\nWhy?")
    (tmp_path / ".gitignore").write_text("embargoed.*\nresults/figures/\n")
    write_notebook("n = 1", TABLE.format("embargoed"), name="embargoed")
    write_notebook("n = 1", TABLE.format("one") + "\n" + FIGURE)
    files = build_archive_files()
    assert [name for name in files if name.startswith("examples")] == ["examples/open.csv"]
    assert "results/figures/blank.png" in files and not any("embargoed" in name for name in files)


def test_build_supplement_packs_used_records_and_reports_private_inputs(write_notebook, tiny, tmp_path, capsys):
    (tmp_path / ".gitignore").write_text("private.csv")
    (tmp_path / "private.csv").write_text("question,answer\nA private question?,no")
    setup = f"import uqnb\nfrom uqnb import plots\nmodel = {str(tiny())!r}"
    kept_source = write_notebook(setup, "plots.card(uqnb.evaluate(model, 'private.csv'), 'mine')")
    deleted_source = write_notebook(setup, "uqnb.ask(model, ['Why?'], k=2)", name="02_b")
    jobs.measure_notebooks([kept_source, deleted_source])
    deleted_source.unlink()
    files = build_archive_files()
    assert "private.csv" not in files and not any("records/samples" in name for name in files)
    report = capsys.readouterr().out.partition("private.csv. That file is not packed")[2]
    assert "results/cards/mine" in report and "results/records/metrics/own-" in report


def test_build_supplement_packs_only_rows_in_use_and_can_be_rebuilt(
    write_notebook, tiny, write_dataset, results, tmp_path, monkeypatch
):
    choices = {"label": ["1", "2"], "text": ["red", "blue"]}
    write_dataset("arc_easy", "test", [{"question": f"Q{i}?", "choices": choices, "answerKey": "2"} for i in range(4)])
    (tmp_path / "open.csv").write_text("question,answer\nWho wrote Emma?,Austen")
    (tmp_path / "private.csv").write_text("question,answer\nWho is ill?,Ann\nWho was fired?,Bob")
    parameters = f"from uqnb import protocol\nmodel = {str(tiny())!r}"
    declaration = "declared = [protocol.metrics(model, {!r}), protocol.metrics(model, 'arc_easy', {})]".format
    jobs.measure_notebooks([write_notebook(parameters, measurements=declaration("private.csv", 4))])
    (own_path,) = results.glob("records/*/own-*/rows.parquet")
    private_rows = pd.read_parquet(own_path).assign(generation="Zq" + "patient")
    private_rows.to_parquet(own_path)
    private_rows.to_parquet(own_path.with_name("part-0.parquet"))  # as an interrupted run leaves it
    code = "print([measurement.rows().to_json() for measurement in declared])"
    jobs.measure_notebooks([write_notebook(parameters, code, measurements=declaration("open.csv", 2))])
    assert len(pd.read_parquet(own_path)) == 3
    private_rows.to_parquet(own_path.with_name("part-1.parquet"))
    stored = {path: path.read_bytes() for path in results.rglob("*.parquet")}

    files = build_archive_files()
    tables = {name: pd.read_parquet(io.BytesIO(files[name])) for name in files if re.match(r"results/.*parquet", name)}
    assert [len(table) for table in tables.values()] == [2, 2, 1]  # arc_easy's grades and rows, then open.csv's row
    text = "".join([*(content.decode(errors="replace") for content in files.values()), *map(str, tables.values())])
    assert not any(private in text for private in ["Zq" + "patient", *private_rows["id"]])
    assert stored == {path: path.read_bytes() for path in results.rglob("*.parquet")}

    with ZipFile(tmp_path / "dist/supplement.zip") as archive:
        archive.extractall(tmp_path / "unpacked")
    monkeypatch.chdir(tmp_path / "unpacked/supplement")
    monkeypatch.delenv("UQNB_RESULTS")
    monkeypatch.setenv("UQNB_DATA", "nowhere")
    (rebuilt,) = build.build_notebooks([source := Path("notebooks/01_a.ipynb")])
    assert rebuilt.merge_outputs().cells[-1].outputs == papermill_runner.read_notebook(source).cells[-1].outputs


def test_build_supplement_stops_at_key_in_cell_output(write_notebook, tmp_path):
    write_notebook("print('sk-' + 'proj-' + 'FAKE' * 12)")
    with pytest.raises(InputError, match="notebooks/01_a.ipynb: a credential") as error:
        build_supplement()
    assert "FAKE" not in str(error.value) and not list(tmp_path.glob("dist/*"))


def test_build_supplement_rejects_lone_surname_unless_allowed(write_notebook, tmp_path):
    surname = "Zq" + "doe"
    (tmp_path / "LICENSE").write_text(f"Copyright (c) 2026 Test {surname}")
    write_notebook("n = 1", text=f"# A\nSee {surname} (2026).")
    with pytest.raises(InputError, match=f"notebooks/01_a.ipynb: {surname}"):
        build_supplement(anonymous=True)
    files = build_archive_files(anonymous=True, allowed_names=[surname], execute=False)
    assert [surname.encode() in files[name] for name in ("notebooks/01_a.ipynb", "LICENSE")] == [True, False]


def test_build_supplement_finds_hub_owner_case_insensitively(write_notebook):
    owner = "Zq" + "Owner"
    init_repository(["remote", "add", "origin", f"git@example.org:{owner}/paper.git"])
    write_notebook(f"model = '{owner.lower()}/my-model'")
    with pytest.raises(InputError, match=owner.lower()):
        build_supplement(anonymous=True)


def test_build_supplement_finds_escaped_name_and_writes_no_archive(write_notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", user := "zq" + "_doe")
    write_notebook("import getpass\nn = f'runs/{getpass.getuser()}/run'", TABLE.format("one"))
    with pytest.raises(InputError, match=f"results/tables/one.tex: {user}"):
        build_supplement(anonymous=True)
    assert not list(tmp_path.glob("dist/*"))


def test_build_supplement_never_rewrites_data(write_notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", user := "zq" + "planet")
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/q.csv").write_text(text := f"question\nHow far is {user.capitalize()}?")
    write_notebook(code := f"question = 'How cold is {user.capitalize()}?'")
    files = build_archive_files(anonymous=True)
    assert files["examples/q.csv"] == text.encode() and code.encode() in files["notebooks/01_a.ipynb"]


def test_build_supplement_of_blank_collection_has_authors_title(tiny, tmp_path, monkeypatch):
    scaffold.init_collection(directory := tmp_path / "paper", blank=True)
    monkeypatch.chdir(directory)
    monkeypatch.delenv("UQNB_RESULTS")
    (directory / "README.md").write_text("# Capitals & models")
    notebook = papermill_runner.read_notebook(source := directory / "notebooks/01_first.ipynb")
    papermill_runner.assign_parameters(notebook, [f"models={tiny()}"])
    papermill_runner.write_notebook(notebook, source)
    jobs.measure_notebooks([source])
    build.refresh_notebooks([source])
    files = build_archive_files(execute=False)
    assert b"<h1>Capitals &amp; models</h1>" in files["index.html"] and b"highest log-prob" in files["index.html"]
    assert rb"$\ln p(\mathrm{gold})$" in files["supplement.tex"] and b"<math" in files["site/figures.html"]
    assert sum(name.endswith("manifest.json") for name in files) == 1


@pytest.mark.shipped
def test_build_supplement_omits_results_of_deleted_notebooks(tmp_path, monkeypatch):
    scaffold.init_collection(directory := tmp_path / "paper")
    monkeypatch.chdir(directory)
    monkeypatch.delenv("UQNB_RESULTS")
    for path in papermill_runner.list_notebooks():
        path.unlink()
    cells = [new_markdown_cell("# Mine"), new_code_cell("n = 1"), new_code_cell(TABLE.format("mine"))]
    papermill_runner.write_notebook(new_notebook(cells=cells), directory / "notebooks/mine.ipynb")
    files = build_archive_files()
    assert b"<title>Mine</title>" in files["index.html"]
    assert {name.rpartition(".")[0] for name in files if name.startswith("results")} == {"results/tables/mine"}
    assert not {"README.md", "CITATION.cff", "docs/using.md", "data/wordnet_labels.csv"} & set(files)
