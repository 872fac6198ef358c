import json

import pytest

from glassrun._util.redaction import REDACTED, redacted

LONG = "hush0123456789abcdefABCDEF0123456789"


@pytest.mark.parametrize(
    "form",
    [
        "postgresql+psycopg://me:{}@db:5432/x",
        "redis://:{}@db/0",
        "s3:/{}@bucket/x",
        "https://{}@git.invalid/x.git",
        "abfs://container@account/x?sv=1&se={0}&sig={0}",
        "https://h/a?X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Signature={0}&versionId=3",
        "Could not download https://h/a?key={}: it is gone.",
        "sqlite:///study.db?password={}",
        "me:{}@tcp(db:3306)/x",
        "Server=db;User Id=me;Pwd={};Database=x",
        "AccountName=a;AccountKey={};EndpointSuffix=x",
        "host=db password={} dbname=x",
        "lr=0.1,wandb.api_key={},layers=2",
        "--env=HF_TOKEN={}",
        "PGPASSWORD={} train --hf-token {} --steps 3",
        "Authorization: Bearer {}",
        "Authorization: Basic {}",
        "curl -u me:{} https://h/a --proxy-user=you:{}",
        "X-Api-Key: {}",
        '{{"lr": 1, "apiKey": "{}", "n": 2}}',
        "Namespace(lr=1, token='{}')",
        "api_keys=[{}],n=2",
        "| lr | 1 |\n| client_secret | {} |",
    ],
)
def test_only_the_secret_is_taken_out_of_text(form):
    expected = form.format(REDACTED, REDACTED)
    assert redacted(form.format("hush-1", "hush-2")) == expected
    assert redacted(expected) == expected


@pytest.mark.parametrize(
    "value",
    [
        "postgresql://me:p@ss:hush@db/x",
        "postgresql://me@corp:hush@db/x",
        "s3://id:a/hush+b@bucket/x",
        "https://hush:x-oauth-basic@git.invalid/x",
        "sent Bearer hush.1234 to it",
        *(f"a {prefix}{LONG} b" for prefix in ("hf_", "ghp_", "sk-", "sk-ant-", "xoxb-", "glpat-")),
        "eyJhbGciOiJI.eyJzdWIiOiIx.hush",
        "-----BEGIN RSA PRIVATE KEY-----\nhush\n-----END RSA PRIVATE KEY-----",
        ["--password", "two words, hush"],
        ["--password=two words, hush"],
        ["+db.password=a,hush"],
        ["--key", "hush"],
        ["--user", "me:two words hush"],
        {"command": ["a.py", "--set", "db.password", "hush", "HF_TOKEN", "hush"]},
        {"opts": ["SOLVER.LR", "0.1", "WANDB.API_KEY", "hush"]},
        {"headers": [("X-Api-Key", LONG)], "token_github": LONG, "api_key_for_search": LONG},
        {"a": [{"b": {"AWS_SECRET_ACCESS_KEY": "hush"}}]},
        {"credentials": {"id": "hush", "more": ["hush"]}},
        {"headers": {"Authorization": "hush"}, "API_KEY_2": "hush", "vendor_key": LONG},
        {"https://me:hush@host": 1},
    ],
)
def test_secrets_are_found_by_name_and_by_form(value):
    assert "hush" not in json.dumps(redacted(value))
    assert redacted(redacted(value)) == redacted(value)


@pytest.mark.parametrize(
    "name",
    """max_tokens tokenizer pad_token eos_token eos_token_id token_budget key_size sort_key author
    key keys label_key cache_key monkey tokens special_tokens loss_per_token second_pass bypass
    password_file token_path secretary signature authority compat pretrained.mask_token""".split(),  # noqa: SIM905
)
def test_innocent_names_keep_their_values(name):
    for value in ({name: "word"}, {name: 50256}, f"a=1,{name}=word", [f"{name}=word"]):
        assert redacted(value) == value


@pytest.mark.parametrize(
    "value",
    [
        {"token": 50256, "use_auth_token": True, "api_key": None, "password": "", "secret": 0.5},
        {"odd_token": "<odd>", "columns": ["password", "token", "age"], "label": "secret"},
        "1" * 80 + "x=a",  # A careless pattern would never get through this name.
        ["--label", "password", "--no-auth", "--steps", "3"],
        {"command": ["python", "-u", "a.py", "--label", "token", "a.csv", "--user", "me"]},
        {"columns": ["user.password", "user.age", "API_KEY", "AGE"], "token_budget": 1e9},
        {"token_cache_dir": f"cache/{LONG}", "token_hash": LONG, "password_resets": "weekly"},
        "https://host:8080/@me/a?version=2&expires=3",
        "hf://datasets/me/set@main ssh://git@host/x git@host:me/x image:1@sha256:ab",
        "runs/sk-learn-baseline-with-a-long-name-2 0123456789abcdef0123456789abcdef01234567",
        "An unknown token: word. The bearer brought runs/top_secret: nothing.",
    ],
)
def test_innocent_values_stay(value):
    assert redacted(value) == value


def test_a_numeric_secret_is_found_as_tensorboard_stores_it():
    assert redacted({"password": 912873465.0}) == {"password": REDACTED}
