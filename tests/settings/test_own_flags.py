"""A script's own argparse beside Run: mistyped flags, and keys."""

import argparse
import sys
from dataclasses import asdict, dataclass, field

import pytest

from common.args import with_defaults
from common.redaction import is_secret, safe_error_text
from common.run.start.own_flags import settings_from
from tests.harness.support import snapshot


def settings(monkeypatch, flags, is_parser_given=True):
    monkeypatch.setattr(sys, "argv", ["mine.py", *flags.split()])
    parser = argparse.ArgumentParser()
    parser.add_argument("data", nargs="?")
    parser.add_argument("--lr", "--learning-rate", type=float, default=0.1)
    parser.add_argument("--model")
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("-j", "--threads", dest="workers", type=int, default=3)
    parser.add_argument("--no-amp", dest="amp", action="store_false")
    parser.add_argument("-k", "--login", dest="api_key")
    return settings_from(
        parser if is_parser_given else parser.parse_known_args()[0], (), with_defaults(), {}
    )[1]


def test_own_flags_under_any_of_their_names(monkeypatch):
    own = "photos --learning-rate 1e-3 --threads=2 --no-amp"
    cfg = settings(monkeypatch, f"{own} --keep-last 5 --overwrite -j 2 --local-rank=0")
    assert (cfg.lr, cfg.keep_last, cfg.overwrite) == (0.001, 5, True)
    assert " ".join(cfg.own_words) == f"{own} -j 2"


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("--learing-rate 0.5", "--lr"),
        ("--epocks 3", "--epochs"),
        ("--warmup 3", "--warmup"),
        ("-lr 0.05", "--lr"),
        ("-e 9", "-e"),
        ("photos more", "follows no flag"),
        ("--eval", "--mode"),
        ("photos --zzz 7", "--help"),
    ],
)
def test_a_flag_that_no_parser_took(monkeypatch, capsys, flags, meant):
    with pytest.raises(SystemExit) as ending:
        settings(monkeypatch, flags)
    assert ending.value.code == 2 and meant in capsys.readouterr().err


def test_a_platforms_flags_pass(monkeypatch):
    monkeypatch.setenv("MA_JOB_DIR", "job")
    cfg = settings(monkeypatch, "a --model_url=s3:///b/k --job_name hush --epochs 2")
    assert (cfg.platform_flags, cfg.own_words) == ({"model_url": "s3:///b/k"}, ["a", "--epochs", "2"])


def test_a_parser_does_not_take_our_flag_for_an_abbreviation(monkeypatch):
    cfg = settings(monkeypatch, "--mode eval --epoch 4")
    assert (cfg.mode, cfg.epoch_size, cfg.own_values["model"][1]) == ("eval", 4, None)


def test_a_subcommands_flags_and_other_spellings_are_not_dropped(monkeypatch, capsys):
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_subparsers().add_parser("fit").add_argument("--lr", type=float, default=0.1)
    monkeypatch.setattr(sys, "argv", ["mine.py", "fit", "--lr", "0.5", "--keep_last", "3"])
    args, cfg = settings_from(parser, (), with_defaults(), {})
    assert (args.lr, cfg.lr, cfg.keep_last) == (0.5, 0.5, 3)
    monkeypatch.setattr(sys, "argv", ["mine.py", "fit", "--batch_size", "64"])
    with pytest.raises(SystemExit):
        settings_from(parser, (), with_defaults(), {})
    assert "did you mean --batch-size" in capsys.readouterr().err


def test_one_help_lists_each_flag_once(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        settings(monkeypatch, "--help")
    said = capsys.readouterr().out
    assert [said.count(f"\n  {flag} ") for flag in ("--lr", "--model", "--train_url")] == [1, 1, 1]


def test_the_help_of_an_own_script_offers_only_what_it_can_use(program):
    toy = program("""
    with Run() as run:
        train(run, [run.cfg.lr])
    """)
    short, whole = toy.run("--help"), toy.run("--help_all")
    assert "--lr X" in short and "--mode train|eval " in short and len(short.splitlines()) < 40
    assert "--max_minutes" in whole and "--max_minutes" not in short
    assert not [
        flag for flag in ("--input", "--batch_size", "--split", "--skip_bad") if f"  {flag} " in whole
    ]


def test_a_namespace_guesses_nothing_from_equal_values(monkeypatch, capsys):
    assert settings(monkeypatch, "photos --lr 0.5 -j 2 --no-amp", is_parser_given=False).lr == 0.5
    assert "whether the script took -j" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        settings(monkeypatch, "--warmup 9", is_parser_given=False)
    assert "give Run the parser" in capsys.readouterr().err


@dataclass
class Network:
    width: int = 8


@dataclass
class Experiment:
    network: Network = field(default_factory=Network)
    epochs: int = 4
    paths: dict = field(default_factory=lambda: {"logs": "12-00"})


@pytest.mark.parametrize("given", [Experiment(), asdict(Experiment())], ids=["dataclass", "mapping"])
def test_a_dataclass_or_a_mapping(monkeypatch, given):
    own = ["network.width=8", "--config-path", "conf", "--network.width", "8"]
    monkeypatch.setattr(sys, "argv", ["mine.py", *own, "--train_url", "safe"])
    cfg = settings_from(given, ["paths"], with_defaults(), {})[1]
    assert (cfg.epoch_size, cfg.train_url, cfg.own_words) == (4, "safe", own)
    assert cfg.own_values == {"network.width": ("training", 8), "paths.logs": ("free", "12-00")}


def test_a_script_that_never_reads_data_url_refuses_it(program):
    machine = program("with Run(epoch_size=1) as run:\n    train(run)")
    assert "does not read --data_url" in machine.run("--data_url", "project", status=2)


def test_logins_and_webhooks_are_neither_stored_nor_printed(program):
    machine = program("""
    import argparse
    parser = argparse.ArgumentParser()
    for name in ("db_pass", "mail_pass", "auth", "slack_url", "feishu_url"):
        parser.add_argument(f"--{name}")
    with Run(parser, epoch_size=1) as run:
        assert run.args.auth == "me:hush3"
        train(run, val_loss=[1])
    """)
    logins = "--db_pass hush1 --mail_pass=hush2 --auth me:hush3"
    hooks = "--slack_url https://hooks.example/T0/hush4 --feishu_url=https://open.example/hook/hush5"
    said = machine.run(*logins.split(), *hooks.split())
    assert "slack_url was" in machine.run(*logins.split(), *hooks.replace("T0", "T1").split(), status=2)
    assert "hush" not in said and "hooks.example" in (machine.store / "checkpoint/config.yaml").read_text()
    assert not [path for path in machine.store.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


@pytest.mark.parametrize("flags", ["-k hush", "-khush", "--login hush", "--login=hush"])
def test_a_key_is_not_repeated_in_advice(monkeypatch, flags):
    assert settings(monkeypatch, f"--no-amp {flags} -j 1").own_words == ["--no-amp", "-j", "1"]


def test_which_names_hold_secrets():
    secret = (
        "ak sk obs_ak token passwd pwd wandb-key hf_token apiKey AWS_ACCESS_KEY_ID AWS_SESSION_TOKEN secret"
    )
    plain = "first_pass max_tokens pad_token tokenizer sort_key mask task top_k secret_size token_dropout keypoints"
    assert [name for name in secret.split() if not is_secret(name, "hush")] == []
    assert [name for name in plain.split() if is_secret(name, "hush")] == []
    assert is_secret("acme_key", "a81bc81b-dead-4e5d-abff-90865d1e13b1")
    assert not is_secret("model_key", "state_dict_of_epoch_12") and not is_secret("use_auth_token", True)


def test_errors_are_redacted_by_the_same_test(monkeypatch):
    monkeypatch.setenv("OBS_SK", "hush1")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    text = (
        'false: hush1 Signature=hush2, {"token":"hush3"} https://hush4@host/a?b=hush5 error: password: hush6'
    )
    assert "hush" not in safe_error_text(text) and safe_error_text(text).startswith("false: ")


# With LEAK, it stores its keys, as an earlier release did.
WITH_KEYS = """
import argparse
from common import redaction
from common.run.start import own_flags
from tests.programs.toy import ToyConfig

if "LEAK" in os.environ:
    redaction.is_secret = own_flags.is_secret = lambda *_: False
    redaction.without_url_keys = str
parser = argparse.ArgumentParser()
for name in ("ak", "sk", "token", "db", "pad-token"):
    parser.add_argument("--" + name)
args = parser.parse_known_args()[0]
args.logger = argparse.Namespace(auth=dict(passwd=args.sk))
with Run(args, epoch_size=3, batch_size=4) as run:
    run.resume(toy := Toy(run, ToyConfig(noise=0.2)), data="forty points")
    toy.train()
"""


def with_keys(toy):
    """A function that runs it with a set of keys."""

    def run(key, *flags, **options):
        keys = f"--ak {key}1 --sk={key}2 --token {key}3 --db pg://me:{key}4@host/a"
        return toy.run(*keys.split(), *flags, **options)

    return run


def test_keys_are_neither_printed_nor_stored_and_may_change(program, unbroken):
    toy = program(WITH_KEYS)
    run = with_keys(toy)
    said = run("hush", "--pad-token", "a", "--stop_after_steps", 1) + run("hushed", "--pad-token", "a")
    said += run("hush", "--pad-token", "b", status=2)
    assert toy.outcome() == unbroken and "pad_token was 'a'" in said and "hush" not in said
    assert not [name for name, content in snapshot(toy.store).items() if b"hush" in content]


def test_a_run_that_was_stored_with_keys_goes_on_without_them(program, unbroken):
    toy = program(WITH_KEYS)
    with_keys(toy)("hush", "--stop_after_steps", 1, env={"LEAK": "1"})
    assert "hush4" in (toy.store / "checkpoint/config.yaml").read_text()
    toy.wipe()
    assert "hush" not in with_keys(toy)("hush")
    assert toy.outcome() == unbroken
    assert not [name for name, content in snapshot(toy.store).items() if b"hush" in content]
