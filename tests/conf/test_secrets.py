"""What is stored of a setting that is a secret, or that comes from the environment."""

import os
import re
from pathlib import Path

import pytest

from ropeway.conf import credentials
from ropeway.conf.build import bind
from ropeway.conf.credentials import redacted, restored
from ropeway.conf.inherited import Inherited
from ropeway.conf.nested import flattened
from ropeway.errors import UserError
from ropeway.pipelines.tracking import identity
from ropeway.pipelines.tracking.run import run_name
from tests.support.driving import composer

MINE = "+callbacks.c._target_=tests.support.own.keywords"


def composed(*overrides, inherited=None):
    return composer().job([MINE, *overrides], inherited)


def stored(job):
    return redacted(job.config.model_dump(mode="json"))


def again(job, *overrides):
    """The job as a later command composes it from the stored config."""
    sections = {name: stored(job)[name] for name in ("callbacks", "dataset", "train")}
    return composer().job(overrides, Inherited(sections, {}))


@pytest.mark.parametrize(
    ("value", "setting", "kept"),
    [
        ("hunter2", "${oc.env:WHAT}", "${oc.env:WHAT}"),
        ("a", "${oc.env:WHAT}/a/banana", "${oc.env:WHAT}/a/banana"),
        ("a", "${oc.env:WHAT,b}", "${oc.env:WHAT}"),
        ("a", "'${oc.decode:${oc.env:WHAT}}'", "${oc.env:WHAT}"),
        ("a", "x${vars.v}", "x${oc.env:WHAT}"),
        ("a", "[{deep:${oc.env:WHAT}}]", [{"deep": "${oc.env:WHAT}"}]),
        ("p@ss/w", "'pg://me:${oc.env:WHAT}@host'", "pg://me:${oc.env:WHAT}@host"),
        ("abc", "'https://host/f?sig=${oc.env:WHAT}'", "https://host/f?sig=${oc.env:WHAT}"),
        ("a", "${oc.env:NOT_SET_ANYWHERE,b}", "b"),
        ("64", "${oc.env:WHAT}", "64"),
        ("1e-3", "'${oc.decode:${oc.env:WHAT}}'", 0.001),
        ("true", "${oc.env:WHAT}", "true"),
    ],
)
def test_a_text_from_the_environment_is_stored_as_its_reference(value, setting, kept, monkeypatch):
    monkeypatch.setenv("WHAT", value)
    job = composed("+vars.v=${oc.env:WHAT}", f"+callbacks.c.given={setting}")
    assert stored(job)["callbacks"]["c"]["given"] == kept
    assert again(job).config.callbacks == job.config.callbacks
    assert stored(again(job))["callbacks"] == stored(job)["callbacks"]


def test_a_password_of_digits_is_no_number(monkeypatch):
    monkeypatch.setenv("DB_PASS", "4711")
    job = composed("+callbacks.c.given=${oc.env:DB_PASS}", "+callbacks.c.password=1234")
    assert not re.search("4711|1234", str(stored(job)["callbacks"]))


def test_a_text_that_a_resolver_makes_of_a_variable_is_a_secret(monkeypatch):
    monkeypatch.setenv("WHAT", "{login: xq7}")
    job = composed("+callbacks.c.given='${oc.decode:${oc.env:WHAT}}'")
    assert job.config.callbacks["c"].options == {"given": {"login": "xq7"}}
    assert "xq7" not in str(stored(job))


@pytest.mark.parametrize("value", ["mlp", "train", "accuracy", "resnet18", "classification"])
def test_a_common_value_is_replaced_in_its_own_setting_alone(value, monkeypatch):
    monkeypatch.setenv("WHAT", value)
    job = composed("+callbacks.c.given=${oc.env:WHAT}", f"+callbacks.c.other={value}")
    assert re.findall(r"oc\.env:WHAT", str(stored(job))) == ["oc.env:WHAT"]
    assert redacted(text := f"The {value} of my_{value}s") == text


def test_a_secret_is_replaced_in_any_text_unless_it_is_a_common_word(monkeypatch):
    for name, value in {
        "WHAT": "k9-Zq81xw",
        "DB_PASS": "hunter2",
        "A_PASSWORD": "password",
    }.items():
        monkeypatch.setenv(name, value)
    composed("+callbacks.c.given=${oc.env:WHAT}")
    text = "No password for k9-Zq81xw or hunter2 in hunter25"
    assert redacted(text) == "No password for k9-Zq81xw or ${oc.env:DB_PASS} in hunter25"
    expected = "No password for ${oc.env:WHAT} or ${oc.env:DB_PASS} in hunter25"
    assert credentials.redacted_error(text) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokenizer", "HuggingFaceTB/SmolLM2"),
        ("tokens", "many-many-many"),
        ("readout_token", "mean_pooling"),
        ("url", "abfss://container@account/a?max_tokens=100"),
        ("pad_token", "endoftext"),
        ("token", "<|endoftext|>"),
        ("password_column", "password_2"),
        ("low_pass", "butterworth4"),
        ("key", "customer_id"),
        ("url", "https://host/a?design=1&monkey=2"),
    ],
)
def test_an_innocent_setting_is_stored_as_it_is(name, value, monkeypatch):
    monkeypatch.setenv("TOKENIZER", "HuggingFaceTB/SmolLM2")
    assert stored(composed(f"+callbacks.c.{name}='{value}'"))["callbacks"]["c"][name] == value


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("api_key", "xq7", "xq7"),
        ("clientSecret", "xq7", "xq7"),
        ("hf_token", "hf_xq7xq7xq7", "hf_xq7xq7xq7"),
        ("url", "https://host/f?sv=1&sig=xq7%3D&se=2", "xq7%3D"),
        ("url", "pg://me:xq7@host/db", "me:xq7"),
        ("dsn", "Server=host;Pwd=xq7;Port=1", "xq7"),
    ],
)
def test_a_typed_secret_is_not_stored_and_can_be_given_again(name, value, secret, monkeypatch):
    job = composed(line := f"+callbacks.c.{name}='{value}'")
    records = stored(job), redacted(job.overrides), run_name([], job.overrides, {}, "id")
    assert "xq7" not in str(records)

    variable = f"ROPEWAY_SECRET_CALLBACKS_C_{name.upper()}"
    with pytest.raises(UserError, match=rf"callbacks\.c\.{name}=.* `export {variable}=\.\.\.`"):
        bind((without := again(job)).config.callbacks["c"], "callbacks.c")
    retyped = again(job, line.lstrip("+")).config
    assert identity.experiment_settings(retyped) == identity.experiment_settings(without.config)
    monkeypatch.setenv(variable, secret)
    assert bind(again(job).config.callbacks["c"], "callbacks.c")() == {name: value}


def test_a_short_secret_is_left_out_of_a_swept_override():
    for value in "xq7", "xq8":
        composed(f"+callbacks.c.api_key={value}")
    assert "xq" not in redacted("+callbacks.c.api_key=xq7,xq8 +callbacks={c:{api_key:xq7}}")


@pytest.mark.parametrize("is_relative", [False, True])
def test_a_path_from_the_environment_is_found_from_another_folder(is_relative, monkeypatch):
    Path("real").mkdir()
    Path("link").symlink_to("real")
    monkeypatch.setenv("DATA", "link" if is_relative else str(Path("link").absolute()))
    job = composed("dataset=npz", "dataset.path=${oc.env:DATA}/x.npz")
    assert stored(job)["dataset"]["path"].endswith("${oc.env:DATA}/x.npz")
    monkeypatch.chdir("real")
    assert again(job).config.dataset == job.config.dataset
    assert stored(again(job))["dataset"] == stored(job)["dataset"]
    sections = {"dataset": stored(job)["dataset"]}
    monkeypatch.setenv("DATA", str(Path.cwd()))
    assert composed(inherited=Inherited(sections, {})).config.dataset == job.config.dataset


def test_a_variable_that_is_not_set_is_asked_for_where_it_is_needed(monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    monkeypatch.setenv("HOW", "bf16")
    job = composed("dataset=npz", "dataset.path=${oc.env:DATA}", "train.precision=${oc.env:HOW}")
    inherited = Inherited({name: stored(job)[name] for name in ("dataset", "train")}, {})
    monkeypatch.delenv("DATA")
    dataset = composed(inherited=inherited).config.dataset  # enough for a job that reads no data
    with pytest.raises(UserError, match=r"dataset\.path=.*`export DATA=\.\.\.`"):
        bind(dataset, "dataset")
    monkeypatch.delenv("HOW")
    with pytest.raises(UserError, match=r"train\.precision=.*`export HOW=\.\.\.`"):
        composed(inherited=inherited)


def test_a_stage_stores_the_references_of_its_pipeline(monkeypatch):
    monkeypatch.setenv("LAYER", "conv1")
    job = composed("pipeline=finetune", "pipeline.head_freeze=[${oc.env:LAYER}]").stages["head"].job
    assert flattened(stored(job))["model.freeze"] == ["${oc.env:LAYER}"]
    assert "conv1" not in str(job.overrides)


def test_a_header_that_is_read_and_written_again_keeps_its_references(monkeypatch):
    monkeypatch.setenv("ACTIVATION", "tanh")
    header = {"model": {"act": "${oc.env:ACTIVATION}"}, "class_names": ["tanh"]}
    assert restored(header) == {"model": {"act": "tanh"}, "class_names": ["tanh"]}
    assert redacted(restored(header)) == header


@pytest.mark.parametrize(
    "line",
    [
        'API_KEY = "xq7"',
        "connect(password='xq7')",
        'options = {"client_secret": "xq7"}',
        'os.environ["HF_TOKEN"] = "hf_xq7xq7xq7"',
        'os.getenv("DB_PASS", "xq7")',
        'URL = "pg://me:xq7@host"',
        'client = Client("known-xq7-secret")',
        'API_KEY: str | None = r"xq7"',
        'DSN = "host=db user=ml password=xq7"',
        'login("hf_xq7ABCDEFGHIJKLMNOP")',
        "-  api_key: xq7",
        "+  given: ${oc.env:DB_PASS,xq7}",
    ],
)
def test_source_is_kept_without_its_secrets(line, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "known-xq7-secret")
    kept = credentials.redacted_source(line, is_yaml=line[0] in "+-")
    assert ("xq7" in kept, "REDACTED" in kept) == (False, True)


def test_innocent_source_is_kept_as_it_is():
    source = """
url = f"pg://{user}:{password}@{host}/db?token={token}"
password = os.environ["DB_PASS"]
given = input("password: ") or "none"
blank_token, f = "__blank__", vectorize(g, signature="(n)->()")
pad_token, y = "<pad>", x @ w
def connect(api_key: str, token=None): ...
"""
    assert credentials.redacted_source(source) == source
    for file in Path(os.path.realpath(credentials.__file__)).parents[1].glob("models/*.py"):
        assert credentials.redacted_source(file.read_text()) == file.read_text()
