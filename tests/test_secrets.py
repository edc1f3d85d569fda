"""However a secret is typed, and whatever it holds, it reaches nothing that is shown or kept."""

import json
import string
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote

import pytest
from commands import run
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import InputError
from harness.cases.files.case_files import read_cases
from harness.core.options import Options
from harness.core.options.values import parse_arguments
from harness.core.secrets import covered, hide, places_of, secrets_in, spellings
from harness.engines.registry import find_engine
from harness.media.decoding import inspect_video
from harness.media.image import picture_from_file

seeded = settings(derandomize=True, max_examples=25, deadline=None, database=None)
START, END = "Zq7xWv31", "Kp9jRt55"
"""Each secret has these at its ends, so that a leak is seen however its middle is escaped."""
SECRETS = st.text(string.punctuation + "é中a1", max_size=6).map(lambda middle: START + middle + END)
TYPED = {
    "plain": lambda s: f"password={s}",
    "JSON": lambda s: "extra=" + json.dumps({"store": [{"apiKey": s}]}),
    "single quotes": lambda s: "extra=" + repr({"store": {"api_key": s}}),
    "single quotes, nested": lambda s: "extra=" + repr({"credentials": {"a": {"b": 1}, "c": s}}),
    "unclosed": lambda s: "extra=" + json.dumps({"db-password": s})[:-1],
    "JSON in JSON": lambda s: "extra=" + json.dumps({"text": json.dumps({"secret": s})}),
    "quotes eaten by the shell": lambda s: f"extra={{api_key:{quote(s, safe='')},b:1}}",
    "query": lambda s: f"url=https://example.invalid/v1?a=1&api_key={quote(s, safe='')}&b=2",
    "signed": lambda s: f"url=s3://bucket/a?X-Amz-Security-Token={quote(s, safe='')}",
    "user and password": lambda s: f"url=redis://me:{s}@example.invalid:6379/0",
    "no scheme": lambda s: f"url=me:{s}@example.invalid:6379",
    "header": lambda s: "headers=" + json.dumps([f"X-Api-Key: {s}"]),
    "bearer": lambda s: f"header=Bearer {quote(s, safe='')}",
    "another's token": lambda s: f"gitlab_token={START}{END}",
}


def leaks(text):
    return START in text or END in text


@pytest.mark.parametrize("form", TYPED)
@seeded
@given(SECRETS)
def test_an_argument_is_hidden_in_a_command_and_however_an_engine_prints_it(form, secret):
    arguments = parse_arguments([TYPED[form](secret)])
    options = Options("m", engine_args=arguments, template_args=arguments)
    assert not leaks(options.command())
    assert not leaks(json.dumps(hide(arguments)))
    secrets, [value] = set(secrets_in(arguments)), arguments.values()
    for printed in (str(value), repr(value), json.dumps(value), repr(repr(value)), ascii(arguments)):
        assert not leaks(hide(f"bad value {printed} was given", secrets))


def test_a_secret_that_an_engine_has_cut_short_is_hidden_too():
    secret = f"{START}-and-more-{END}"
    quoted = f"input_value='{secret[:12]}...{secret[-9:]}'"
    assert not leaks(covered(quoted, places_of(spellings([secret], in_part=True), quoted)))


def test_a_number_and_a_python_object_are_hidden():
    class Config:
        def __repr__(self):
            return f"Config(size=3, api_key='{START}')"

    command = Options("m", engine_args={"password": 902137, "config": Config()}).command()
    assert ("902137" in command, leaks(command), "size=3" in command) == (False, False, True)


@pytest.mark.parametrize(
    "text",
    [
        "'a' is not an argument. Write it as KEY=VALUE.",
        "Give vllm@0.28.0, vllm@path/to/python, or http://127.0.0.1:8000/v1/models/a@b.",
        "NoCredentialsError: Unable to locate credentials",
        "Unknown key: 'size'. The token: 17. pad_token='<|endoftext|>', hf_token=None, max_tokens=5",
        '{"url":"http://127.0.0.1:80","by":"me@example.invalid"}',
    ],
)
def test_other_text_is_left_as_it_is(text):
    assert hide(text, secrets_in({"api_key": "e"})) == text


def test_long_text_takes_no_long_time():
    began = time.process_time()
    for unit in ("a", "a:", "a://", "key=", "?a=b&", "{'key':'", '"key":{', "a-"):
        hide(unit * 5_000)
    assert time.process_time() - began < 3


def refusal(call, *arguments):
    with pytest.raises(InputError) as raised:
        call(*arguments)
    return str(raised.value)


@seeded
@given(SECRETS)
def test_what_is_refused_is_not_repeated_with_its_secret(tmp_path_factory, secret):
    folder = tmp_path_factory.getbasetemp()
    for text in (f"me:{secret}@host:8000/v1", f"{secret}@host:8000", f"host:8000/v1?k={secret}"):
        assert not leaks(refusal(find_engine, text, folder))
    assert not leaks(refusal(inspect_video, Path(f"https://me:{secret}@host/a.mp4")))
    assert not leaks(refusal(find_engine, f"http://me:1/{secret}@127.0.0.1/v1", folder))
    assert not leaks(refusal(parse_arguments, [f"api_key:{secret.replace('=', '')}"]))
    for url in (f"https://me:{secret}@host/a.png", f"s3://me:{secret}@host/a", f"http://host/a?k={secret}"):
        assert not leaks(refusal(picture_from_file, url))
        for row in ({"image": url}, {"audio": url}, {"video": url}, {"prompt": "a", "max_tokens": url}):
            (folder / "secret.jsonl").write_text(json.dumps(row))
            assert not leaks(refusal(read_cases, folder / "secret.jsonl"))


def test_a_server_with_no_scheme_is_told_its_form(tmp_path):
    assert "http://host:port/v1" in refusal(find_engine, "localhost:8000/v1", tmp_path)
    assert not leaks(refusal(find_engine, f"{START}@host", tmp_path))
    for other in ("vlm@0.28.0", "vlm@venv/bin/python", "./runs/12:30"):
        assert f"{other!r} is neither" in refusal(find_engine, other, tmp_path)


def test_a_value_that_lost_its_equals_sign_is_not_repeated():
    code, output = run("check", "./none", "--engine-arg", "api_key", START)
    assert (code, leaks(output)) == (2, False)


@pytest.mark.parametrize("flag", ["--cases", "--max-tokens"])
def test_the_command_hides_them_in_any_error(flag):
    code, output = run("check", "./none", flag, f"https://me:{START}\\{END}@example.invalid/a?token={END}")
    assert (code, leaks(output), "example.invalid" in output) == (2, False, True)


def test_a_worker_hides_them_in_whatever_it_prints():
    script = f"""
import logging, warnings
from harness.runtime.worker.log_secrets import keep_out_of_log
logging.basicConfig()
secret = {START!r} + chr(92) + {END!r}
keep_out_of_log({{"arguments": {{"password": secret}}}})
print([secret])
warnings.warn(secret)
logging.error("failed", exc_info=ValueError(secret))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout + done.stderr).count("[hidden]") == 3
    assert not leaks(done.stdout + done.stderr)


def test_pytest_shows_none_in_a_traceback_or_its_files(pytester, monkeypatch):
    monkeypatch.setenv("ADDRESS", f"me:{START}@host:8000")
    pytester.makepyfile("""
        import os
        def test_engine(parity): parity.check("./none", candidate=os.environ["ADDRESS"])
        def test_model(parity): parity.check("./" + os.environ["ADDRESS"])
    """)
    result = pytester.runpytest("--parity-json=run.json", "--tb=long")
    result.assert_outcomes(failed=2)
    assert not leaks(result.stdout.str() + (pytester.path / "run.json").read_text())
