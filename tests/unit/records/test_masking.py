"""Secrets in quoted text. These are made up, and put together so that no scanner trips."""

import base64
import random
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.reports.records import SVD, encoded, fit, save
from utilcallbacks import load
from utilcallbacks.monitor.options import parse
from utilcallbacks.records.environment import Build
from utilcallbacks.records.events import Degraded
from utilcallbacks.records.masking import mask_code, mask_text
from utilcallbacks.reports.html import page
from utilcallbacks.reports.notebook import fragment
from utilcallbacks.runtime.guard import Guard
from utilcallbacks.runtime.sites import Sources

TOKEN = "hf_" + "swordfish" * 3
SHAPES = [
    TOKEN,
    "ghp_" + "a" * 36,
    "github_pat_" + "ab_" * 9,
    "sk-proj-" + "word-" * 6,
    "xoxb-" + "1234-" * 5,
    "AKIA" + "EXAMPLE" * 2 + "AB",
    "glpat-" + "x" * 20,
    "AIza" + "b" * 35,
    "eyJ" + "hbGciOiJIUzI1NiJ9.eyJzdWIi.c2ln",
    "0123456789abcdef" * 2 + "01234567",
    "wJalrXUtnFEMI/K7MDENG/" + "bPxRfiCYEXAMPLEKEY",
    "123e4567-e89b-12d3-a456-426614174000",
    "-----BEGIN RSA " + "PRIVATE KEY-----\\nMIIE",
]
# § stands for the secret.
LINES = [
    'connect(host="db", password="§", device="cpu")',
    "self.api_key: str = '§'",
    'fetch(x.cpu(), token="§")',
    'post(url, headers={"Authorization": "§"})',
    'post(url, headers={"X-Api-Key": b"§", "Accept": "text/csv"})',
    'cfg["clientSecret"] = "§"',
    'get(url, auth=("§", "§"), timeout=3)',
    'os.environ.get("DB_PASSWORD", "§")',
    'HF_TOKEN = os.getenv("HF_TOKEN") or "§"',
    'user, db_pass = "§", "§"',
    'ftp.login("§", "§")',
    'run(["tool", "--token", "§", "data"])',
    'password = ("§" "§") + """§"""',
    'SecretStr("§")',
    'if password == "§": x.cpu()',
    'get("https://***:§@example.org:8080/a?b=1")',
    'open("postgres://***:§@db/prod")',
    'clone("https://§@example.org/a.git")',
    'get(f"https://example.org/{name}?api_key=§&page=2")',
    'get("https://a.org/b?sv=1&sig=§")',
    "system(\"curl -u bob:§ -H 'Authorization: Bearer §' a.org\")",
    'system("tool --password §")',
    'connect("Server=db;Pwd=§;Database=x")',
    """loads('{"password": "§"}')""",
    "x = x.cpu()  # password: §",
    "x = x.cpu()  # the password is §",
    "x.cpu()  # HF_TOKEN=§",
    "x.cpu()  # api key: §  # utilcallbacks: ignore[cpu-op]",
    'connect(password="§',
    'open("postgres://***@corp.org:§@db/x")',
    """open(f"postgres://{cfg['user']}:§@{host}/x")""",
    'open("postgres://" + user + ":§@db/x")',
    'open("bob:§@tcp(db:3306)/x")',
    'connect(password=os.getenv("DB", "§"))',
    'fetch(token=b64decode("§"), passcode=str("§"))',
    'add_argument("--hf-token", type=str, default="§")',
    'system("sshpass -p § scp a b")',
    'system("mysql -h db -p§")',
]
ORDINARY = [
    "u, s, v = torch.linalg.svd(h.cpu())",
    "torch.cuda.synchronize()  # the token is on the GPU",
    'token = logits.argmax(-1).to("cpu")',
    'tokenizer(text, pad_token="pad", eos_token="</s>")',
    'ids = batch["token"].to("cuda")',
    'df[["token", "label"]]',
    'sorted(rows, key="length")',
    'self.log("val/loss", loss, key="layer1.0.conv2d.weight")',
    'if token == "[CLS]": continue',
    'load("meta-llama/Llama-3.1-8B-Instruct", token=os.environ["HF_TOKEN"])',
    'load("Qwen/Qwen2-VL-7B-Instruct-AWQ")',
    'getattr(m, "Wav2Vec2ForSequenceClassification")',
    'torch.save(state, "checkpoints/resnet50_lr1e-4_bs32_epoch10/model_final.pt")',
    'get("http://localhost:8080/a@b?page=2", headers={"Authorization": f"Bearer {token}"})',
    'print(f"next token: {token}, key={key}")',
    "connect(password=password, api_key=self.key)",
    'load("PekingU/RTDetrV2_r50vd")',
    'add_argument("--device", type=str, default="cpu")',
    'login(token=os.getenv("HF_TOKEN"))',
    "x = a[:, 1:n]@b",
    'system("mkdir -p runs")',
    'password_file = "conf/db.txt"',
    'einsum("bqd,bkd->bqk", query, key)',
    'author = "Zoë"',
    "y = block(x)  # basic blocks, key: value pairs",
    'hf_hub_download("a/b", "model.safetensors")',
    'clone("ssh://git@example.org/a.git")',
    'mode = dict(forward_pass="fused", key="image")',
    'get("http://[::1]:8080/")',
    "x = y[:, None] if a != b else {1: 'it\\'s'}",
    "",
]


@pytest.mark.parametrize("secret", SHAPES)
@pytest.mark.parametrize("line", ['f(x.cpu(), "§")', "f(x.cpu())  # mine is §"])
def test_a_token_is_known_by_its_shape(line, secret):
    assert mask_code(line.replace("§", secret)) == line.replace("§", "***")


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("secret", ["swordfish", "hunter2"])
def test_any_value_is_known_by_its_place(line, secret):
    given = line.replace("://***:", "://bob:").replace("§", secret)
    assert mask_code(given) == line.replace("§", "***")


@pytest.mark.parametrize("line", ORDINARY)
def test_an_ordinary_line_stays_as_it_is(line):
    assert mask_code(line) == line


@pytest.mark.parametrize("password", ["p@ss", "a/b#c", "p%40ss:w"])
def test_a_urls_password_may_hold_any_character(password):
    assert mask_text(f"no route to s3://id:{password}@host/a") == "no route to s3://***:***@host/a"


def test_nearly_every_random_key_is_masked():
    draw = random.Random(0)
    keys = [
        key
        for _ in range(250)
        for key in (
            "".join(draw.choices(string.ascii_letters + string.digits, k=32)),
            draw.randbytes(16).hex(),
            base64.b64encode(draw.randbytes(30)).decode(),
            base64.urlsafe_b64encode(draw.randbytes(32)).decode(),
        )
    ]
    assert sum(mask_code(f'f("{key}")') != 'f("***")' for key in keys) <= 10


@given(st.sampled_from(LINES + ORDINARY), st.integers(0, 90))
def test_a_masked_line_that_is_cut_short_keeps_its_text(line, length):
    once = mask_code(mask_code(line.replace("§", "hunter2"))[:length])
    assert mask_code(once) == once


def test_a_line_is_masked_before_it_is_cut_and_keeps_its_ignore_comment(tmp_path):
    start = f'f(x.cpu(), "{"a " * 85}", '
    file = tmp_path / "train.py"
    file.write_text(f'{start}"{SHAPES[9]}")  # utilcallbacks: ignore[cpu-op]\n')
    site = Sources().site(str(file), 1)
    assert (site.text, site.ignored) == (f'{start}"***")  # utilcall'[:200], ("cpu-op",))


@pytest.mark.parametrize(
    "line", [f'h.cpu(), "{TOKEN}"', 'h.cpu(), "https://bob:swordfish', 'h.cpu(), pw="swordfish']
)
def test_an_earlier_releases_record_shows_no_secret(tmp_path, line):
    entries = [
        *fit(cpu_op=SVD, outcome=None),
        Degraded("a part", "§"),
        Build("torch", "2", error="§"),
    ]
    record = encoded(entries).replace(SVD.text.encode(), line.replace('"', '\\"').encode())
    report = load(save(tmp_path / "run.jsonl", record.replace("§".encode(), TOKEN.encode())))
    for shown in (str(report), str(report.to_dict()), page(report), fragment(report)):
        assert "h.cpu()" in shown and "swordfish" not in shown
    assert report.run.build.error == "***"


def test_an_errors_message_is_masked():
    guard = Guard()
    failures = []
    guard.on_failure = failures.append
    guard.fail("logging", ConnectionError("401 for url: https://a.org/v1?access_token=abc&run=7"))
    expected = "ConnectionError: 401 for url: https://a.org/v1?access_token=***&run=7"
    assert failures[0].error == expected
    with pytest.raises(ValueError, match=r"not 's3://\*\*\*:\*\*\*@bucket/runs'"):
        parse({"output_dir": "s3://id:swordfish@bucket/runs"})
