"""Tasks in Harbor's form, on the tests' image."""

import json

from tests.support.containers import IMAGE

ANSWER_TEST = '#!/bin/bash\n[ "$(cat answer.txt)" = 42 ]\necho $((! $?)) > /logs/verifier/reward.txt\n'


def write_harbor_task(folder, config="", files=None, dockerfile=None, image=IMAGE):
    """`config` goes on from `[environment]`. A file that is None is left out."""
    named = "" if dockerfile is not None else f'docker_image = {json.dumps(image)}\nworkdir = "/app"\n'
    usual = {
        "task.toml": f"[environment]\n{named}{config}\n",
        "instruction.md": "Write 42 to answer.txt.\n",
        "tests/test.sh": ANSWER_TEST,
        "solution/solve.sh": "#!/bin/bash\necho 42 > answer.txt\n",
        "environment/Dockerfile": None if dockerfile is None else f"FROM {image}\n{dockerfile}\n",
    }
    for name, content in (usual | (files or {})).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def passes_if(condition):
    return {"tests/test.sh": f"#!/bin/bash\n{condition}\necho $((! $?)) > /logs/verifier/reward.txt\n"}
