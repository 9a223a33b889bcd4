"""A model's plan for a task: its schema, the checks that need no model, and the folder that it becomes."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from opid.prompts import Template

# Whatever reaches a path or a Dockerfile has a pattern, so it cannot leave its folder or its line.
_PART = r"\.?[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"
Relative = Annotated[str, Field(pattern=rf"^{_PART}(/{_PART})*$", max_length=200)]
Absolute = Annotated[str, Field(pattern=rf"^(/{_PART})+$")]
Package = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.+-]*(==?[A-Za-z0-9_.+:~-]+)?$")]
Text = Annotated[str, Field(pattern=r"\S")]
Seconds = Annotated[int, Field(gt=0, le=3600)]


def template(name: str) -> Template:
    return Template(str(Path(__file__).with_name("templates") / f"{name}.jinja"))


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid")
    prompt: Text
    task_name_hint: str | None = None
    available_tools: list[str] = []
    environment_hints: list[str] = []
    constraints: list[str] = []


class Setting(BaseModel):
    base_image: str = Field(default="python:3.15-slim", pattern=r"^[a-z0-9][A-Za-z0-9_./:@-]*$")
    workdir: Absolute = "/app"
    apt_packages: list[Package] = []
    pip_packages: list[Package] = []
    build_timeout_sec: Seconds = 600
    cpus: int = Field(default=1, gt=0, le=8)
    memory_mb: int = Field(default=2048, ge=64)
    storage_mb: int = Field(default=1024, ge=16)


class SupportFile(BaseModel):
    relative_path: Relative
    content: str
    purpose: str = ""


class Verifier(BaseModel):
    test_code: Text
    timeout_sec: Seconds = 120
    pip_packages: list[Package] = []


class Evidence(BaseModel):
    source_type: str
    quote: Text
    evidence_id: str = ""
    source_name: str = ""
    rationale: str = ""


class Blueprint(BaseModel):
    task_id: str = Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")
    title: str = ""
    instruction_md: Text
    difficulty: Literal["easy", "medium", "hard"] = "medium"
    category: str = "terminal"
    tags: list[str] = []
    output_path: Absolute
    acceptance_criteria: list[str] = []
    environment: Setting = Setting()
    support_files: list[SupportFile] = []
    data_builder_python: str = ""
    oracle_python: Text
    verifier: Verifier
    agent_timeout_sec: Seconds = 600
    evidence: list[Evidence] = []
    assumptions: list[str] = []
    family_hypotheses: list[str] = []
    reference_tasks: list[str] = []
    validation_checks: list[str] = []


class Issue(BaseModel):
    severity: Literal["error", "warning"] = "error"
    area: str
    message: str


class Critique(BaseModel):
    issues: list[Issue]


def rule_issues(plan: Blueprint, request: Request) -> list[Issue]:
    texts = {"instruction": plan.instruction_md, "oracle": plan.oracle_python, "verifier": plan.verifier.test_code}
    missing = [area for area, text in texts.items() if plan.output_path not in text]
    issues = [Issue(area=area, message=f"it never spells out {plan.output_path}") for area in missing]
    asked = " ".join([request.prompt, *request.available_tools, *request.environment_hints, *request.constraints])
    for item in plan.evidence:
        if item.source_type != "prompt" or " ".join(item.quote.split()) not in " ".join(asked.split()):
            message = f"{item.quote!r} must be an exact quotation from the request, with the source_type `prompt`"
            issues.append(Issue(area="evidence", message=message))
    return issues


def render(plan: Blueprint, folder: Path) -> None:
    """Write the task into a new folder. Nothing in it is a link, or is run here."""
    labels = {"difficulty": plan.difficulty, "category": plan.category, "tags": [*plan.tags, "model-written"]}
    metadata = {name: json.dumps(value, ensure_ascii=False) for name, value in labels.items()}  # also valid TOML
    files = {
        "instruction.md": plan.instruction_md,
        "task.toml": template("task.toml").render(plan=plan, metadata=metadata),
        "environment/Dockerfile": template("Dockerfile").render(plan=plan),
        "environment/scripts/build_data.py": plan.data_builder_python,
        "solution/solve.sh": "#!/bin/bash\npython3 /solution/solve.py",
        "solution/solve.py": plan.oracle_python,
        "tests/test.sh": template("test.sh").render(),
        "tests/test_outputs.py": plan.verifier.test_code,
    }
    texts = {name: text.rstrip() + "\n" for name, text in files.items()}
    texts |= {f"environment/files/{file.relative_path}": file.content for file in plan.support_files}
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
