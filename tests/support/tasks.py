"""Tasks in ClawGym's directory form."""

import json

WORKSPACE = "/root/.openclaw/workspace"


def answer_checker(expected):
    return (
        "import json, pathlib, sys\n"
        "path = pathlib.Path(sys.argv[1], 'answer.txt')\n"
        f"print(json.dumps({{'right': float(path.is_file() and path.read_text().strip() == {expected!r})}}))\n"
    )


def write_task(folder, prompt="Write 42 to answer.txt.", inputs=None, checker=None, other=None):
    entry = {"task_id": folder.name, "user_query": prompt, "metadata": {}}
    files = {f"input_files/{name}": text for name, text in (inputs or {}).items()}
    files["data_entry.json"] = json.dumps(entry | ({"input_mount_dir": WORKSPACE} if inputs else {}))
    files["reward/check.py"] = checker or answer_checker("42")
    for name, content in (files | (other or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder
