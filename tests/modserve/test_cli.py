import pytest

from modserve.cli import main


@pytest.mark.parametrize(
    ("words", "cause", "command"),
    [
        ("", "required: COMMAND", "modserve"),
        ("trian", "'train'", "modserve"),
        ("train photos", "required: -o", "modserve train"),
        ("domains", "required: COMMAND", "modserve domains"),
        ("serve --port x", "--port", "modserve serve"),
        ("eval a b --top", "arguments: --top", "modserve eval"),
        ("domains delete birds 2", "arguments: 2", "modserve domains delete"),
        ("domains delete birds --version 0", "'0' is no version", "modserve domains delete"),
        ("domains download birds -1", "'-1' is no version", "modserve domains download"),
        ("domains canary birds 2 110%", "from 0 to 100", "modserve domains canary"),
        ("domains canary birds 2 nan", "from 0 to 100", "modserve domains canary"),
        ("tenants set acme --domains -1", "such as 100, or none", "modserve tenants set"),
        ("tenants set acme --images-per-second inf", "such as 50, or none", "modserve tenants set"),
        ("tenants set acme --stored-bytes 2XB", "such as 2GB, or none", "modserve tenants set"),
    ],
)
def test_a_mistake_in_the_arguments_gives_one_line_that_points_to_its_help(words, cause, command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert line.endswith(f"; see `{command} --help`")


@pytest.mark.parametrize(
    ("words", "start"),
    [
        ("push birds none --key any", "cannot use none: No such file or directory; check the path"),
        ("eval photos b.safetensors", "cannot use photos: Is a directory; a file is wanted"),
        ("predict robin.jpg robin.jpg", "robin.jpg: this is not a safetensors file"),
        ("predict b.safetensors none/", "none does not exist; give the path of an image"),
        ("classify birds photos --key any", "there are no images in photos; give an image"),
        ("eval b.safetensors photos --against-backbone resnet50", "--against-backbone is that of an older"),
        ("keys create --tenant Acme --key any", "'Acme' cannot name a tenant: use"),
        ("domains show birds. --key any", "'birds.' cannot name a domain: use"),
    ],
)
def test_a_wrong_file_or_name_is_quoted_with_the_cure(words, start, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    (tmp_path / "robin.jpg").write_bytes(b"\xff\xd8" * 20)
    assert main(words.split()) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith(f"modserve: {start}")
