"""`fastconv convert --dry-run`."""

from dataclasses import replace

from fastconv.cli.terminal import say, say_json, say_table
from fastconv.formats.record import RECORD
from fastconv.pipeline.target import Plan
from fastconv.planning.inputs import storages
from fastconv.run.machine import Machine
from fastconv.run.to_files.destination import Destination
from fastconv.run.to_files.local.conversion import lack_of_space
from fastconv.run.to_files.local.disk import free_space
from fastconv.run.to_files.local.folder import Folder
from fastconv.units import format_size


def show_plan(plan: Plan, destination: Destination, machine: Machine, as_json: bool) -> None:
    """Too little space is only a warning, since a plan is often made before room is."""
    if not destination.keeps_record:
        plan = replace(plan, files=[file for file in plan.files if file.name != RECORD])
    free, is_local = None, isinstance(destination, Folder)
    if isinstance(destination, Folder):
        free = free_space(destination.workspace)
        if message := lack_of_space(destination, plan.size):
            plan.notes.warnings.append(message)
    outputs = (output for file in plan.tensor_files for output in file.outputs)
    temporary = sum(storage.scratch_size for storage in storages(outputs))
    if as_json:
        needs = {
            "disk": plan.size if is_local else 0,
            "free_disk": free,
            "temporary_disk": temporary,
            "memory": machine.memory,
        }
        say_json({"destination": str(destination), **plan.as_dict(), **needs, "device": str(machine)})
        return
    say(f"{plan}\n")
    available = "" if free is None else f", of {format_size(free)} free"
    rows = [
        ["disk" if is_local else "upload", f"{format_size(plan.size)} at {destination}{available}"],
        ["memory", f"at most {format_size(machine.memory)} of buffers; {machine.threads} threads on {machine}"],
    ]
    if machine.computing_threads > machine.threads:
        rows[-1][1] += f", or {machine.computing_threads} for a merge or a K-quant"
    if temporary:
        rows.append(["temporary", f"{format_size(temporary)} in TMPDIR, to inflate compressed sources"])
    say_table(rows)
    say("Nothing was written.")
