"""The commands that call a server, against a real one."""

import io
import json
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from modserve.cli import main
from modserve.client import Client, ServerError
from tests.adapters_store.parts import small_bundle
from tests.programs import free_port
from tests.server import png


@pytest.fixture
def run(server, monkeypatch, capsys, tmp_path):
    """Runs a command with the local server's key file. Gives its output, or its one line of refusal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODSERVE_HOME", str(server.folder / "home"))
    monkeypatch.setenv("MODSERVE_URL", server.url)
    for name in ("MODSERVE_KEY", "MODSERVE_ADMIN_KEY_FILE"):
        monkeypatch.delenv(name, raising=False)

    def run(command, *words, fails=False):
        status = main([*command.split(), *map(str, words)])
        out, err = capsys.readouterr()
        assert status == int(fails), err
        assert not fails or (err.count("\n"), out) == (1, "")
        return err if fails else out

    return run


@pytest.fixture
def bundle(backbone, tmp_path):
    def bundle(seed=0, labels="ab"):
        path = tmp_path / f"{seed}.safetensors"
        path.write_bytes(small_bundle(backbone, seed, labels))
        return path

    return bundle


def items(output):
    return [json.loads(line) for line in output.splitlines()]


def test_a_domain_goes_from_push_through_canary_and_rollback_to_delete(run, bundle, tmp_path):
    assert "version 1 is live" in run("push pets", bundle(1))
    assert "version 1 is already live" in run("push pets", bundle(1))
    assert "version 2 is staged" in run("push pets --stage", bundle(2))
    assert "version 1, 12.5% to version 2" in run("domains canary pets 2 12.5%")
    assert run("domains traffic pets v2") == "pets: version 2; precision auto\n"
    assert run("domains rollback pets") == "pets: version 1; precision auto\n"
    assert run("domains precision pets fp32") == "pets: version 1; precision fp32\n"
    assert run("domains list --search pets").split("\n")[1].split() == [
        "pets",
        "default",
        "version",
        "1",
        "fp32",
    ]
    assert run("domains show pets").count("48x32 stretch") == 2
    actions = [line.split()[2] for line in run("domains history pets").splitlines()[1:]]
    assert actions == ["precision", "rollback", "traffic", "traffic", "upload", "upload"]

    run("domains download pets")
    run("domains download pets 2 -o second")
    assert (tmp_path / "pets-1.safetensors").read_bytes() == bundle(1).read_bytes()
    assert (tmp_path / "second").read_bytes() == bundle(2).read_bytes()

    assert "no version" in run("domains delete pets --version 9 --yes", fails=True)
    run("domains delete pets --version 2 --yes")
    assert [version["version"] for version in json.loads(run("domains show pets --json"))["versions"]] == [1]
    run("domains delete pets --yes")
    assert "no domain 'pets'" in run("domains show pets", fails=True)
    assert run("domains gc") == "removed 0 unused bundles, 0 bytes\n"


def test_a_refused_push_names_its_cause(run, bundle, tmp_path, monkeypatch):
    run("push cars", bundle(1, "abc"))
    assert "with --force" in run("push cars", bundle(2, "ab"), fails=True)
    assert "version 2 is live" in run("push cars --force", bundle(2, "ab"))
    (tmp_path / "junk").write_bytes(bytes(20 << 20))
    assert "not a safetensors file" in run("push cars junk", fails=True)
    assert "key" in run("push cars junk --key wrong", fails=True)
    assert "No such file" in run("push cars missing", fails=True)
    monkeypatch.setattr("modulation.manifest.MAX_BUNDLE_BYTES", 1000)
    assert "limit of 1,000 bytes" in run("push cars junk", fails=True)


def test_a_download_replaces_only_a_file_that_was_named(run, bundle, tmp_path):
    run("push owls", bundle(1))
    trained = bundle(2).rename(tmp_path / "owls-1.safetensors")
    assert "with -o" in run("domains download owls", fails=True)
    assert trained.read_bytes() == bundle(2).read_bytes()
    run("domains download owls -o", trained)
    run("domains download owls")
    assert trained.read_bytes() == bundle(1).read_bytes()
    assert "free some space" in run("domains download owls -o /dev/full", fails=True)


def test_every_page_is_fetched(run, bundle, monkeypatch):
    monkeypatch.setattr("modserve.client.managing.PAGE", 2)
    for number in range(5):
        run(f"push page-{number} --tenant pager", bundle())
        run("push page-0", bundle(number))
        run("keys create --tenant pager")
    assert [d["domain"] for d in items(run("domains list --tenant pager --json"))] == [
        f"page-{n}" for n in range(5)
    ]
    assert [event["version"] for event in items(run("domains history page-0 --json"))] == [5, 4, 3, 2, 1]
    assert len({key["id"] for key in items(run("keys list --tenant pager --json"))}) == 5


@pytest.mark.parametrize(
    "name", ["kept/versions/{}", "kept%2Fversions%2F{}", "kept?x", "kept#", "..", "", "\x1b[2J"]
)
def test_a_name_cannot_reach_another_route(run, bundle, name):
    run("push kept", bundle(1))
    staged = json.loads(run("push kept --stage --json", bundle(2)))["version"]
    refusal = run("domains delete --yes", name.format(staged), fails=True)
    assert "cannot name a domain" in refusal
    assert "\x1b" not in refusal
    run("domains download kept", staged)


def test_labels_cannot_control_the_terminal(run, bundle, server):
    labels = ["\x1b]0;title\x07\x9b2J", "two\nlines\u202e", "猫"]
    run("push odd", bundle(1, labels))
    server.client.post("/v1/domains/odd/classify", content=png()).raise_for_status()
    outputs = [run("domains show odd"), run("domains stats odd"), run("domains show odd --json")]
    outputs.append(run("push odd", bundle(2), fails=True))
    assert all(output.replace("\n", "").isprintable() for output in outputs)
    assert r"two\nlines\u202e, 猫" in outputs[0]
    assert r"two\nlines\u202e 1" in outputs[1]
    assert json.loads(outputs[2])["labels"] == labels


def test_a_key_is_made_used_listed_and_revoked_without_reaching_a_log(run, bundle, server, monkeypatch):
    key = run(
        "keys create --tenant shop --role manage --domains shop-* --expires 30d --note", "for CI"
    ).strip()
    (listed,) = items(run("keys list --tenant shop --json"))
    assert (
        timedelta(days=29)
        < datetime.fromisoformat(listed["expires"]) - datetime.now(UTC)
        <= timedelta(days=30)
    )
    with monkeypatch.context() as patch:
        patch.setenv("MODSERVE_KEY", key + "\r\n")
        run("push shop-1", bundle())
        assert "shop-*" in run("push other", bundle(), fails=True)
        assert "no wider key" in run("keys create --role admin", fails=True)
    run("keys revoke", key)
    assert "revoked" in run("domains list --key", key, fails=True)
    assert run("keys list --tenant shop").split("\n")[1].split()[:5] == [
        listed["id"],
        "shop",
        "manage",
        "shop-*",
        "revoked",
    ]
    assert key[-48:] not in json.dumps(server.events()) + server.stderr


@pytest.mark.parametrize(
    ("text", "moment"), [("2999-01-31", "2999-01-31T00:00Z"), ("2999-01-31T18:00+01:00", "2999-01-31T17:00Z")]
)
def test_an_expiry_without_a_zone_is_in_utc(run, text, moment):
    made = json.loads(run("keys create --json --expires", text))
    assert datetime.fromisoformat(made["expires"]) == datetime.fromisoformat(moment)


def test_a_tenant_is_limited_suspended_and_purged(run, bundle):
    run("tenants set acme --domains 1 --stored-bytes 2GB --images-per-second 5 --keys 7 --history-bytes 1GiB")
    quotas = json.loads(run("tenants set acme --images-per-second none --json"))["quotas"]
    assert quotas == {"images_per_second": None, "domains": 1, "stored_bytes": 2 * 10**9} | {
        "keys": 7,
        "history_bytes": 2**30,
    }
    key = run("keys create --tenant acme --role manage").strip()
    run("push acme-1 --key", key, bundle())
    assert "quota is 1" in run("push acme-2 --key", key, bundle(), fails=True)
    assert "1 of 1" in run("tenants show acme")
    assert "no tenant 'acne'" in run("tenants suspend acne", fails=True)
    run("tenants suspend acme")
    assert "suspended" in run("domains list --key", key, fails=True)
    assert ["acme", "suspended", "unlimited", "1", "2,000,000,000", "7", "1,073,741,824"] in map(
        str.split, run("tenants list").split("\n")
    )
    run("tenants resume acme")
    assert [line.split()[2] for line in run("tenants history acme").splitlines()[1:3]] == [
        "resume",
        "suspend",
    ]
    assert "acme-1" in run("domains list --key", key)
    assert run("tenants purge acme --yes") == "purged acme: 1 domains and 1 keys\n"
    run("domains list --key", key, fails=True)


@pytest.mark.parametrize("text", ["1,000", "1e9", "5 parsecs", "-1"])
def test_an_ambiguous_size_is_refused(run, text):
    with pytest.raises(SystemExit):
        run("tenants set acme", f"--stored-bytes={text}")


def test_nothing_is_deleted_without_a_yes(run, bundle, monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    run("push dear --tenant dear", bundle())
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert "--yes" in run("domains delete dear", fails=True)
    assert "--yes" in run("tenants purge dear", fails=True)
    monkeypatch.setattr(sys, "stdin", Terminal("\ny\n"))
    assert main(["domains", "delete", "dear"]) == 1
    assert "deleted dear" in run("domains delete dear")


@pytest.mark.parametrize("host", ["server.invalid", "localhost.invalid", "127.0.0.1.invalid", "192.0.2.1"])
def test_the_local_admin_key_is_for_this_machine_alone(run, host):
    # Making a client opens no connection.
    with pytest.raises(ServerError, match="only to this machine"):
        Client(f"http://{host}:8000")


def test_the_local_admin_key_goes_through_no_proxy_or_redirect(run, server, monkeypatch):
    asked = []

    class Redirect(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Redirect) as other:
        threading.Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{other.server_port}"
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", url)
        run("domains list")
        assert "answered 307" in run("domains show pets --url", url, fails=True)
        other.shutdown()
    assert asked == ["/v1/domains/pets"]


def test_a_missing_server_or_key_gets_one_line_with_the_cure(run, server, monkeypatch, tmp_path):
    assert "start `modserve serve`" in run(f"domains list --url http://127.0.0.1:{free_port()}", fails=True)
    for url in ("localhost:8000", "http://", "http://127.0.0.1:port", "http://me:secret@127.0.0.1"):
        assert "must be like http://" in run("domains list --url", url, fails=True)
    for url in ("", f"http://127.0.0.1:{server.port + 65536}", "http://127.0.0..1", f"{server.url}/\udcff"):
        assert "must be like http://" in run("domains list --key k --url", url, fails=True)
    assert "needs no /v1" in run(f"domains list --url {server.url}/v1", fails=True)
    assert "use http://" in run(f"domains list --url https://127.0.0.1:{server.port}", fails=True)
    for key in ("“quoted”", ""):
        assert "copy it again" in run("domains list --key", key, fails=True)
    assert "cannot be sent" in run("domains list --search", "\udcff", fails=True)
    monkeypatch.setenv("MODSERVE_HOME", str(tmp_path))
    assert "set MODSERVE_KEY" in run("domains list", fails=True)


def test_help_imports_nothing_heavy_and_a_push_no_torch(run, bundle):
    script = f"""
import sys
from modserve.cli import main
assert not {{"httpx", "pydantic", "numpy"}} & sys.modules.keys()
assert main(["push", "light", {str(bundle())!r}]) == 0
assert not {{"torch", "numpy"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
