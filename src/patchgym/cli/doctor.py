"""`doctor`."""

import asyncio

import typer

from patchgym.cli.output import JsonFlag, finish

app = typer.Typer()


@app.command()
def doctor(as_json: JsonFlag = False) -> None:
    """Check this machine. Exits with 1 if the default sandbox does not work."""
    from patchgym.config.machine import examine

    report = asyncio.run(examine())
    found = report["devices"]
    gpus = f"{found['cuda_device_count']} x {found['cuda_device_name']}"
    lines = [
        f"devices     {gpus if found['cuda_available'] else 'no GPU'}, "
        f"{found['memory_gb']} GB of memory, torch {found['torch']}",
        f"would use   {found['device']}, {found['dtype']}, {found['threads']} threads",
    ]
    for section in ("sandboxes", "programs", "extras"):
        for name, part in report[section].items():
            lines.append(f"{name:<11} {'ok' if part['ok'] else 'missing'}: {part['detail']}")
    works = report["sandboxes"]["bubblewrap"]["ok"]
    finish(report, "\n".join(lines), as_json=as_json, passed=works)
