"""A grader that tests each distinct patch once, however many of the models write it."""

import hashlib
from pathlib import Path

from patchgym.files import replace_file
from patchgym.grading.repair import RepairGrader, RepairSettings
from patchgym.protocols import FreshSandbox
from patchgym.records import Grade, Submission, Task


class Remembered(RepairGrader):
    class Settings(RepairSettings):
        folder: str

    settings: Settings

    async def grade(self, task: Task, submission: Submission, fresh: FreshSandbox) -> Grade:
        key = hashlib.sha256((task.id + submission.model_dump_json()).encode()).hexdigest()
        path = Path(self.settings.folder, key)
        if not path.exists():
            grade = await super().grade(task, submission, fresh)
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, grade.model_dump_json().encode())
        return Grade.model_validate_json(path.read_bytes())
