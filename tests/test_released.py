"""The stores and policies of each release open with the same numbers, and without a model call.

Each archive in released/ holds a small random model, its questions, the store and policies that the release wrote, and
the results that it gave. 0.4.0.zip also holds the script that wrote it, and has Python 3.11's function fingerprints.
"""

import json
import runpy
import shlex
import shutil
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
from mocks import ScriptedModel
from typer.testing import CliRunner

import uqnb
from uqnb import epistemic, migration, protocol
from uqnb.cli import app
from uqnb.errors import InputError
from uqnb.records import Record

SETTINGS = {"k": 3, "max_new_tokens": 4}
VERSIONS = ["0.3.1", "0.4.0"]


@pytest.fixture
def extract_release(tmp_path, monkeypatch, forbid_model_loading):
    """Return a function that extracts a release's archive to the working directory, and returns its results."""

    def extract_archive(version, allow_loading=False):
        with ZipFile(Path(__file__).with_name("released") / f"{version}.zip") as archive:
            archive.extractall(tmp_path)
        monkeypatch.chdir(tmp_path)
        if not allow_loading:
            forbid_model_loading()
        return json.loads((tmp_path / "expected.json").read_text())

    return extract_archive


def assert_matches(scored, expected_columns):
    expected = pd.DataFrame(expected_columns)
    pd.testing.assert_frame_equal(scored[list(expected)], expected)


def ask_by_paper_method(model="model"):
    return uqnb.ask(model, "questions.json", method="paper", **SETTINGS)


def get_options(case):
    functions = runpy.run_path("functions.py")
    custom = {"equivalence": functions["have_same_length_parity"], "grading": functions["starts_like_answer"]}
    return {"default": {}, "paper": {"method": "paper"}, "functions": custom}[case]


def read_store(results):
    return {path: path.read_bytes() for path in results.rglob("[!.]*") if path.is_file()}


def test_ask_opens_0_3_1_samples(extract_release):
    expected = extract_release("0.3.1")
    assert_matches(ask_by_paper_method(), expected["ask"])


@pytest.mark.parametrize("case", ["paper", "functions"])
def test_ask_opens_0_4_0_samples(extract_release, case):
    expected = extract_release("0.4.0")
    assert_matches(uqnb.ask("model", f"{case}.json", **SETTINGS, **get_options(case)), expected["ask"][case])


def test_ask_reuses_0_4_0_samples_under_current_default_rule(extract_release, monkeypatch):
    expected = extract_release("0.4.0", allow_loading=True)
    monkeypatch.setattr(type(uqnb.load_model("model")), "generate", lambda *_: pytest.fail("The model sampled again."))
    assert_matches(uqnb.ask("model", "default.json", **SETTINGS), expected["ask"]["default"])


@pytest.mark.parametrize("version", VERSIONS)
def test_repetition_opens_released_curves(extract_release, version):
    expected = extract_release(version)
    assert epistemic.repetition("model", [("Why?", "a", "b")], 2).rows().first_logprob.tolist() == expected["curve"]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("file", ["choices.csv", "open.csv"])
def test_evaluate_opens_released_metrics(extract_release, version, file):
    expected = extract_release(version)
    options = {"chat": False, "method": "paper"}
    assert len(uqnb.evaluate("model", file, 1, **options).rows) == 1  # The key of 0.3.1 depends on the whole file.
    values = uqnb.evaluate("model", file, **options).summary.value
    assert values[list(expected[file])].to_dict() == pytest.approx(expected[file])


def test_evaluate_applies_custom_grader_to_0_4_0_metrics(extract_release):
    expected = extract_release("0.4.0")
    report = uqnb.evaluate("model", "open.csv", chat=False, grading=get_options("functions")["grading"])
    assert report.rows.generation_correct.tolist() == expected["function_grades"]


def test_ask_applies_0_3_1_policy_and_its_settings(extract_release):
    expected = extract_release("0.3.1")
    abstained = uqnb.ask("model", "questions.json", policy="model/policy.json").abstained
    assert abstained.tolist() == expected["abstained"] and 0 < abstained.sum() < len(abstained)
    assert "lenient" in str(uqnb.Policy.load("model/policy.json"))
    with pytest.raises(InputError, match="equivalence"):
        uqnb.ask("model", "questions.json", policy="model/policy.json", method="default", equivalence="default")


def test_ask_applies_0_4_0_paper_policy(extract_release):
    expected = extract_release("0.4.0")
    abstained = uqnb.ask("model", "paper.json", policy="paper-policy.json").abstained
    assert abstained.tolist() == expected["abstained"]["paper"] and 0 < abstained.sum() < len(abstained)


@pytest.mark.parametrize(("case", "grader"), [("default", "rule, version 1"), ("functions", "starts_like_answer")])
def test_ask_gives_command_that_recalibrates_0_4_0_policy(extract_release, monkeypatch, case, grader):
    extract_release("0.4.0", allow_loading=True)
    options, old_policy = get_options(case), uqnb.Policy.load(f"{case}-policy.json")
    assert grader in str(old_policy)
    with pytest.raises(InputError, match="older rule") as error:
        uqnb.ask("model", f"{case}.json", policy=old_policy, **options)
    monkeypatch.setattr(type(uqnb.load_model("model")), "generate", lambda *_: pytest.fail("The model sampled again."))
    command = str(error.value).partition(": uqnb ")[2].replace("CALIBRATION_FILE", f"{case}.json")
    CliRunner().invoke(app, shlex.split(command.replace("FILE.py", "functions.py")), catch_exceptions=False)
    policy = uqnb.Policy.load("new-policy.json")
    assert (policy.score, policy.target_error, policy.delta) == (
        old_policy.score,
        old_policy.target_error,
        old_policy.delta,
    )
    assert (~uqnb.ask("model", f"{case}.json", policy=policy, **options).abstained).sum() == policy.answered


def test_ask_migrates_for_loaded_model(extract_release, monkeypatch):
    expected = extract_release("0.3.1", allow_loading=True)
    lm = uqnb.load_model("model")
    for method in ("generate", "score"):
        monkeypatch.setattr(lm, method, lambda *arguments, **options: pytest.fail("The model was called."))
    assert uqnb.ask(lm, "questions.json", policy="model/policy.json").abstained.tolist() == expected["abstained"]


def test_migration_rejects_other_model_files(extract_release):
    extract_release("0.3.1")
    Path("model/chat_template.jinja").write_text("{{ messages[0].content }}")
    assert epistemic.sampling("model", "questions.json", method="paper", **SETTINGS).count_missing_rows() == 8
    with pytest.raises(InputError, match="model files"):
        uqnb.ask("model", "questions.json", policy="model/policy.json")


def test_migration_rejects_other_token_limit(extract_release):
    extract_release("0.3.1")
    assert protocol.metrics("model", "open.csv", chat=False, max_new_tokens=8).count_missing_rows() == 2
    Path("open.csv").write_text(Path("open.csv").read_text() + f"Long?,{'x' * 40}\n")
    assert protocol.metrics("model", "open.csv", chat=False).count_missing_rows() == 3


def test_migration_skips_rows_of_edited_function(extract_release):
    expected = extract_release("0.4.0")

    def have_same_length_parity(first, second):
        return True

    measurement = epistemic.sampling("model", "functions.json", equivalence=have_same_length_parity, **SETTINGS)
    assert measurement.count_missing_rows() == sum(count > 1 for count in expected["ask"]["functions"]["clusters"])


def test_migration_keeps_legacy_files_and_runs_once(extract_release, results):
    extract_release("0.3.1")
    legacy_files = read_store(results)
    ask_by_paper_method()
    migrated_files = read_store(results)
    ask_by_paper_method()
    assert legacy_files.items() < migrated_files.items() and read_store(results) == migrated_files


def test_migration_removes_gold_answers_from_ids(extract_release):
    expected = extract_release("0.3.1")
    ask_by_paper_method()
    Path("questions.json").write_text(Path("questions.json").read_text().replace("zebra", "horse"))
    assert ask_by_paper_method().response.tolist() == [row["response"] for row in expected["ask"]]


def test_migration_renames_rows_in_place_without_losing_any(extract_release, results):
    expected = extract_release("0.3.1")
    # This is the record that 0.3.1 writes when the model's key is unchanged, as for any Hub model.
    (legacy_directory,) = results.glob("local/records/samples/*")
    manifest = json.loads((legacy_directory / "manifest.json").read_text())
    manifest["key"] |= uqnb.Checkpoint("model").get_record_key()
    record = Record(results / "local/records", manifest["key"])
    shutil.move(legacy_directory, record.directory)
    (record.directory / "manifest.json").write_text(json.dumps(manifest))
    legacy_rows = record.read_rows()

    uqnb.ask("model", "questions.json", n=3, method="paper", **SETTINGS)
    assert len(record.read_rows()) == 8 and record.read_rows().id.isin(legacy_rows.id).sum() == 5
    assert_matches(ask_by_paper_method(), expected["ask"])
    assert len(record.read_rows()) == 8 and not record.read_rows().id.isin(legacy_rows.id).any()


@pytest.mark.parametrize("completed_write_count", range(3))  # It writes the manifest, a part and rows.parquet.
def test_migration_resumes_after_interruption(extract_release, monkeypatch, completed_write_count):
    expected, replace, written_paths = extract_release("0.3.1"), Path.replace, []

    def replace_or_interrupt(path, target):
        if len(written_paths) == completed_write_count:
            raise KeyboardInterrupt
        written_paths.append(replace(path, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        ask_by_paper_method()
    assert_matches(ask_by_paper_method(), expected["ask"])


def test_migration_copies_benchmark_rows_with_their_grades(tmp_path):
    key = {"kind": "samples", "questions": "triviaqa", "model": "some/model", "equivalence": "function same"}
    legacy_record, record = Record(tmp_path, key | {"equivalence": "function same 0123456789ab"}), Record(tmp_path, key)
    legacy_record.register_run("weights", {"versions": {"uqnb": "0.4.0"}})
    legacy_record.append_rows(rows := [{"id": "a", "rank": 0}, {"id": "b", "rank": 1}])
    legacy_record.save_grades("default 1", grades := pd.DataFrame({"id": ["a", "b"], "correct": [True, False]}))
    migration.migrate_record(record, uqnb.Checkpoint("some/model"), (), (), is_stale=lambda row: False)
    assert record.read_table().to_pylist() == rows and record.read_manifest()["weights"] == "weights"
    pd.testing.assert_frame_equal(record.read_grades("default 1"), grades)


def test_migrate_policy_settings_adds_only_missing_model_name():
    model = uqnb.models.resolve_model(ScriptedModel(["oak"]))
    assert migration.migrate_policy_settings({"k": 3}, model) == {"model": "ScriptedModel", "k": 3}
    assert migration.migrate_policy_settings({"model": "other"}, model) == {"model": "other"}
