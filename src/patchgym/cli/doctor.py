"""`doctor` and `install-vllm`."""

import asyncio
from typing import Annotated

import typer

from patchgym.cli.output import JsonFlag, finish, note

app = typer.Typer()


@app.command()
def doctor(
    self_check: Annotated[
        bool | None, typer.Option(help="Sample and train a small model. By default, on a GPU.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check this machine. Exits with 1 if the default sandbox or a self-check fails."""
    from patchgym.config.machine import examine

    report = asyncio.run(examine())
    found = report["devices"]
    gpus = f"{found['cuda_device_count']} x {found['cuda_device_name']}"
    lines = [
        f"devices     {gpus if found['cuda_available'] else 'no GPU'}, "
        f"{found['memory_gb']} GB of memory, torch {found['torch']}",
        f"would use   {found['device']}, {found['dtype']}, {found['threads']} threads",
    ]
    for section in ("gpu", "sandboxes", "programs", "extras"):
        for name, part in report[section].items():
            lines.append(f"{name:<11} {'ok' if part['ok'] else 'missing'}: {part['detail']}")
    report["checks"] = {}
    if found["cuda_available"] if self_check is None else self_check:
        from patchgym.config.self_check import check_device

        note("checking kernels, samplers and an update, on a small random model")
        report["checks"] = asyncio.run(check_device())
    for name, part in report["checks"].items():
        verdict = "ok" if part["ok"] else "FAILED"
        lines.append(f"{name:<11} {verdict}: {part['detail']} ({part['seconds']} s)")
    parts = report["sandboxes"]["bubblewrap"], *report["checks"].values()
    works = all(part["ok"] for part in parts)
    finish(report, "\n".join(lines), as_json=as_json, passed=works)


@app.command()
def install_vllm(
    requirements: Annotated[
        list[str] | None, typer.Argument(help="What pip installs, for another build of vLLM.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Give vLLM an environment of its own, which runs then find. It takes several gigabytes."""
    from patchgym.sampling.vllm import installing

    python = installing.install_vllm(requirements or ())
    finish({"python": python}, f"The sampler `vllm` now runs in {python}", as_json=as_json)
