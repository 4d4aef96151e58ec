"""Secrets stay secret."""

import pytest

from launcher.credentials import hide_secrets, holds_secret

KEY = "0123456789abcdef" * 2 + "01234567"
SCRIPT = ("job=script", "device=cpu")


def open_files_with(folder, text):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return [path for path in files if path.stat().st_mode & 0o077 and text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("env WANDB_API_KEY={} true", KEY),
        ("export DB_PASSWORD='{}'; true", "hunter2"),
        ("train.py --password {}", "s3nh4"),
        ("train.py --api-key={}", "abcd"),
        ("train.py --wandb_key {}", KEY),
        ("train.py --token {}", KEY),
        ("MY_SERVICE_TOKEN={}", "123e4567-e89b-12d3-a456-426614174000"),
        ("AWS_SECRET_ACCESS_KEY={}", "wJalrXUtnFEMI/K7MDENG/bPxRfiCY"),
        ("wandb login --relogin {}", KEY),
        ("git clone https://aluna:{}@example.org/x.git", "s3nh4"),
        ("curl -H 'Authorization: Bearer {}' example.org", "abc.def"),
        ("curl -s -u aluna:{} example.org", "s3nh4"),
        ('{{"api_key": "{}"}}', "abcd"),
        ("os.environ['OPENAI_API_KEY'] = '{}'", "abcd"),
        ("wandb.login(key='{}')", KEY),
        ("api_key: {}", KEY),
        ("echo {}", "hf_" + "a" * 34),
        ("echo {}", "sk-proj-" + "a1" * 20),
        ("echo {}", "ghp_" + "a" * 36),
        ("echo {}", "AKIA" + "A" * 16),
    ],
)
def test_the_usual_forms_are_found_and_hidden(form, secret):
    assert holds_secret(form.format(secret))
    assert hide_secrets(form.format(secret)) == form.format("[hidden]")


@pytest.mark.parametrize(
    "text",
    [
        "train.py --max_tokens 512 --pad_token '<pad>' --eos_token=endoftext --use_auth_token true",
        "TOKENIZERS_PARALLELISM=false WANDB_API_KEY=$KEY HF_TOKEN=$(cat ~/token) PWD=/home/aluna",
        "--sort_key=validation_loss_2024 --api-key-file keys.txt --credentials ~/.config/x.json --password --verbose",
        "login(token=os.environ['HF_TOKEN'], password=password, api_key=args.key)",
        "Esqueci minha senha e preciso de ajuda. Senha: use a que você cadastrou.",
        f"job.model=org/model@{KEY} https://example.org:8080/a@b task-specific-distillation-of-transformers",
    ],
)
def test_what_only_looks_alike_is_left_alone(text):
    assert not holds_secret(text)
    assert hide_secrets(text) == text


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ("--", "env", f"WANDB_API_KEY={KEY}", "true"),
        ("--", "echo", "--api-key", KEY),
        (f"job.password={KEY}", "--", "echo", "{job.password}"),
        ("-m", f"job.x=a,https://me:{KEY}@example.org", "--", "echo", "{job.x}"),
    ],
)
def test_a_request_with_one_is_refused_without_repeating_it(retorta, words):
    assert KEY not in retorta.refuses(*SCRIPT, *words)


@pytest.mark.slow
@pytest.mark.parametrize("line", [f"set -x; WANDB_API_KEY={KEY}; exit 1", 'echo "bad: $MY_API_KEY"; exit 1'])
def test_one_in_the_code_or_in_the_output_reaches_no_open_file(retorta, line):
    retorta.write("go.sh", line)
    retorta.environment["MY_API_KEY"] = KEY
    retorta(*SCRIPT, "name=a", "--", "sh", "go.sh", expect=1)
    retorta("report", "a", "--to", "runs/a.html")
    assert open_files_with(retorta.folder / "runs", KEY) == []
    assert KEY not in retorta("status", "a").stdout


@pytest.mark.slow
def test_one_that_the_first_release_stored_reaches_no_report(retorta):
    retorta(*SCRIPT, "name=a", "--", "echo", "--api-key-", "PLACE")
    for name in ("config.yaml", "run.json", "events.jsonl"):
        file = retorta.folder / "runs/a" / name
        file.write_text(file.read_text().replace("--api-key-", "--api-key").replace("PLACE", KEY))
    retorta("report", "a")
    assert KEY not in (retorta.folder / "a.html").read_text() + retorta("show", "a", "--json").stdout
