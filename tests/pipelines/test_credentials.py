"""No test contacts a host: these functions only edit text."""

import pytest

from detlab_pipelines.credentials import Uri, strip_credentials
from detlab_pipelines.errors import DataError, FileError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://KEY:se%2Fcret@bucket/a?region=eu", "s3://bucket/a?region=eu"),
        ("s3://KEY:4/cr+et@bucket/a@b", "s3://bucket/a@b"),
        ("s3://KEY:p@s?s@bucket/a", "s3://bucket/a"),
        ("s3://bucket/a?unknown=SECRET&region=eu&endpoint_override=me:SECRET@host", "s3://bucket/a?region=eu"),
        ("postgresql://me:p@ss@db:5432/runs", "postgresql://db:5432/runs"),
        ("postgresql+psycopg2://me:p@s/s#1@db/runs?sslmode=require", "postgresql+psycopg2://db/runs"),
        ("abfs://box@acct.dfs.core.invalid/a?sp=r&sig=abc%3D", "abfs://box@acct.dfs.core.invalid/a"),
        ("abfs://box:SECRET@acct.dfs.core.invalid/a", "abfs://box@acct.dfs.core.invalid/a"),
        ("gs://bucket?access_token=abc&scheme=https", "gs://bucket?scheme=https"),
        ("http://ann@corp.invalid:SECRET@host", "http://host"),
        ("http://ann:123/SECRET@host:5000/mlflow", "http://host:5000/mlflow"),
        ("http://ann:SE?CR=ET@host", "http://host"),
        ("https://TOKEN@host", "https://host"),
        ("HTTPS://TO/KEN@[::1]:5000", "HTTPS://[::1]:5000"),
        ("mssql+pyodbc://host/db?driver=x&PWD=SECRET", "mssql+pyodbc://host/db"),
        ("mssql://host;UID=me;PWD=SECRET", "mssql://host"),
        ("https://host/path?api_key=SECRET", "https://host/path"),
        ("https://host/path?SECRET", "https://host/path"),
        ("https://me:pw@host/path?email=a@b&key=SECRET", "https://host/path"),
        ("--storage=s3://KEY:SECRET@bucket", "--storage=s3://bucket"),
        ("['s3://k:SECRET@a/x','s3://k:SECRET@b/y']", "['s3://a/x','s3://b/y']"),
        ("Cannot open 'https://host?key=SECRET'. Retry.", "Cannot open 'https://host'. Retry."),
        (
            "Request to http://me:pw@host:5000/api failed, as did s3://k:s@b",
            "Request to http://host:5000/api failed, as did s3://b",
        ),
    ],
)
def test_strip_credentials_removes_user_information_and_query(text, expected):
    assert strip_credentials(text) == strip_credentials(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "hdfs://host:8020/a@b",
        "s3://bucket/me@work/a",
        "gs://anonymous@bucket/a",
        "sqlite:////home/me@work/mlflow.db",
        "http://127.0.0.1:5000/@me/#/experiments/1",
        "Did you mean 'models:/name@alias'?",
        "Is it http://host?",
        "/data/a.jpg?token=1: cannot be read",
        "The scheme is s3://.",
    ],
)
def test_strip_credentials_without_credentials_returns_text_unchanged(text):
    assert strip_credentials(text) == text


@pytest.mark.parametrize(
    ("uri", "text", "expected"),
    [
        ("http://me:two words@host", "to http://me:two words@host/api failed", "to http://host/api failed"),
        ("mssql://host?driver=ODBC 18&PWD=x", "at mssql://host?driver=ODBC 18&PWD=x now", "at mssql://host now"),
        ("http://host?api_key=abc", "with url: /?api_key=abc/api/2.0 (refused)", "with url: //api/2.0 (refused)"),
        ("http://host?a=1&key=é é", "url: /?a=1&key=%C3%A9%20%C3%A9 (refused)", "url: / (refused)"),
        ("http://me:long%20secret@host", "rejected 'long secret'.", "rejected '***'."),
        ("https://long-token@host", "Invalid token long-token", "Invalid token ***"),
        ("postgresql://postgres:postgres@host", "/home/postgres/runs", "/home/postgres/runs"),
    ],
)
def test_strip_credentials_with_uri_in_environment_removes_its_fragments(monkeypatch, uri, text, expected):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert strip_credentials(text) == expected


def test_strip_credentials_with_token_variable_hides_its_value(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "long-token\n")
    assert strip_credentials(r"Invalid header 'Bearer long-token\n'") == r"Invalid header 'Bearer ***\n'"


def test_strip_credentials_on_long_text_takes_linear_time():
    for text in ("a" * 200_000, "http://" + "a." * 100_000 + "b", "http://" + "." * 200_000):
        assert strip_credentials(text) == text


def test_uri_with_credentials_restores_them_percent_encoded():
    uri = Uri.parse("s3://KEY:se/cr+et@bucket/a?session_token=t&region=eu")
    restored = uri.without_credentials().with_credentials(uri)
    assert str(restored) == "s3://KEY:se%2Fcr%2Bet@bucket/a?region=eu&session_token=t"


def test_data_error_message_has_no_credentials():
    assert str(DataError("https://TOKEN@host/a is missing")) == "https://host/a is missing"
    assert str(FileError("https://host/a?key=SECRET", "is missing")) == "https://host/a: is missing"
