"""`demo`, `init`, `train`, `rollout` and `export`."""

import os
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from patchgym.cli.output import JsonFlag, SetFlag, finish, printable
from patchgym.errors import InputError

if TYPE_CHECKING:
    from patchgym.training.run import TrainResult

app = typer.Typer()

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A TOML recipe.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the run in --out, if any.")]


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The run folder.")] = Path("runs/demo"),
    resume: Resume = False,
    as_json: JsonFlag = False,
) -> None:
    """The whole loop on real projects, on a CPU, in under a quarter of an hour."""
    from patchgym.demo.story import run_demo

    shown = run_demo(out, resume=resume)
    browse = f"Browse the run beside the baseline with: patchgym view {out} {out / 'search'}"
    text = f"{_report(shown.result)}\n\n{shown.repair}\n{browse}"
    finish({**asdict(shown.result), "repair": shown.repair}, text, as_json=as_json)


@app.command()
def init(
    path: Annotated[Path, typer.Argument(help="A new file, or a folder for it.")] = Path(),
    as_json: JsonFlag = False,
) -> None:
    """Write a commented recipe that suits this machine."""
    path = path / "recipe.toml" if path.is_dir() else path
    if os.path.lexists(path):
        raise InputError(f"{path} exists; remove it, or name another file")

    from patchgym.config.machine import gpu_memories
    from patchgym.config.starter import starter_recipe
    from patchgym.sampling.vllm.installing import find_vllm

    gpus = gpu_memories()
    name = printable(shlex.quote(str(path))).replace("\n", " ")
    recipe = starter_recipe(gpus, name, has_vllm=find_vllm() is not None)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(recipe)
    steps = recipe.partition("\n\n")[0].replace("# ", "")
    finish({"out": path, "gpus": len(gpus)}, f"Wrote {path}\n{steps}", as_json=as_json)


@app.command()
def train(
    recipe: RecipeFile,
    out: Annotated[Path | None, typer.Option(help="The run folder.")] = None,
    overrides: SetFlag = None,
    resume: Resume = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the recipe and stop.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train by a recipe, with any algorithm."""
    from patchgym.config.recipe import load_recipe

    checked = load_recipe(recipe, overrides)
    if dry_run:
        from patchgym.training.dry_run import plan

        finish(*plan(checked, out), as_json=as_json)
        return
    if out is None:
        raise InputError("name the run folder with --out, as in --out runs/first")

    from patchgym.training.launch import train_recipe

    result = train_recipe(checked, out, resume=resume)
    finish(asdict(result), _report(result), as_json=as_json)


@app.command()
def rollout(
    recipe: RecipeFile,
    task: Annotated[
        str | None, typer.Option(metavar="ID", help="Default: the first to train on.")
    ] = None,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show one episode exactly as it would be trained on."""
    from patchgym.config.recipe import load_recipe

    checked = load_recipe(recipe, overrides)

    from patchgym.training.preview import preview

    finish(*preview(checked, task), as_json=as_json)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Merge LoRA into a whole model.")] = False,
    gguf: Annotated[
        bool, typer.Option("--gguf", help="Merge, and add model.gguf and an Ollama Modelfile.")
    ] = False,
    quantize: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Quantise the GGUF file, as in Q4_K_M.")
    ] = None,
    llama_cpp: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Convert with this checkout of llama.cpp.")
    ] = None,
    push: Annotated[
        str | None, typer.Option(metavar="NAME", help="Upload it to the hub, in private.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Upload it for all to see.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the newest checkpoint as a peft adapter, a Hugging Face model or a GGUF file."""
    if (quantize is not None or llama_cpp) and not gguf:
        raise InputError("--quantize and --llama-cpp are for GGUF files; add --gguf")
    if public and push is None:
        raise InputError("--public is for uploads; add --push NAME")
    from patchgym.training.export import export_run
    from patchgym.training.export.gguf import Converter

    converter = Converter.find(llama_cpp, quantize) if gguf else None
    result = export_run(run, out, merge=merge, gguf=converter, push=push, public=public)
    text = f"wrote the {result['kind']} of step {result['steps']} to {out}"
    if push:
        text += f", and to {result['pushed']} on the hub, in {'public' if public else 'private'}"
    finish(result, text, as_json=as_json)


@app.command("export-data")
def export_data(
    run: Annotated[Path, typer.Argument(help="The folder of a run or an evaluation.")],
    out: Annotated[Path, typer.Option(help="A new JSON Lines file.")],
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Better and worse episodes of a group, for DPO.")
    ] = False,
    held_out: Annotated[
        bool, typer.Option("--held-out", help="Also those on validation and test tasks.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a model's successes as SFT rows, or its groups as preference pairs."""
    from patchgym.training.harvest import harvest

    count = harvest(run, out, pairs=pairs, held_out=held_out)
    finish({"rows": count, "out": out}, f"wrote {count} rows to {out}", as_json=as_json)


def _report(result: "TrainResult") -> str:
    from patchgym.evaluation.summary import by_source, describe_score

    lines, names = [], {"search": "search, no model", "start": "before training"}
    if result.scores:
        lines.append("Held-out score" + (f" (hint: {result.hint})" if result.hint else ""))
    for stage, score in result.scores.items():
        name = names.get(stage, f"after {stage.replace('_', ' ')}")
        lines.append(f"  {name:<18} {describe_score(score)}")
        lines += [f"    {at:<16} {describe_score(own)}" for at, own in by_source(score).items()]
    if result.faults:
        counts = (f"{count} {stage}" for stage, count in result.faults.items())
        lines.append(f"Faults, retried or left out: {', '.join(counts)}")
    lines.append(
        f"{result.steps} step{'s' * (result.steps != 1)}, policy digest {result.policy_digest}"
    )
    best = "" if result.best_step is None else f" of step {result.best_step}, which scored best,"
    return "\n".join([*lines, f"The model{best} is in {result.model_path}"])
