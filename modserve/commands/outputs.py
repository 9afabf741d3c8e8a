"""The files that commands write."""

from pathlib import Path

from modulation.errors import BackboneError, ModserveError


def refuse_to_replace(output: Path, *inputs: Path | str | None) -> None:
    for path in map(Path, filter(None, inputs)):
        if output.exists() and path.exists() and output.samefile(path):
            raise ModserveError(f"writing {output} would destroy an input; give another file to write")


def require_web_page(report: Path) -> None:
    if report.suffix.lower() not in (".html", ".htm"):
        raise ModserveError(f"the report is a web page, so its name must end in .html, unlike {report}")


def require_backbone_file(output: Path) -> None:
    if output.suffix != ".safetensors":
        raise BackboneError(f"{output} must end in .safetensors, for --backbone to see a file")
